// Network policy, secrets and limits, against hosts in the test's own namespaces.
import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Sandbox, Secret } from 'e2b';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { parseCidr } from '@offshoot/contracts';
import { networkObstacle } from '@offshoot/network';
import { Namespace, startStack, waitFor } from '@offshoot/testing';
import { vmmOf } from '../node-resources';
import { AT, ECHO_PORT, Internet } from './internet';

const obstacle = Namespace.obstacle() ?? (await networkObstacle());
if (obstacle) console.log(`The tests of guests' networks are skipped: ${obstacle}`);

const POOL_SIZE = 2;
let stack, internet;
const call = (name, request = {}) => stack.client.call(name, request);
const inSlot = (id, ...words) =>
  execFileSync('nsenter', ['--target', `${vmmOf(stack, id)}`, '--net', ...words], {
    encoding: 'utf8',
  });

/** Which of these addresses echo, by the shell alone, which starts quickly under emulation. */
async function reached(id, ...addresses) {
  const probe = `(exec 3<>/dev/tcp/$at/${ECHO_PORT} && echo $at >&3 && read -r line <&3 && echo $line) 2>/dev/null`;
  return (await stack.sh(id, `for at in ${addresses.join(' ')}; do ${probe}; done; :`))
    .split('\n')
    .filter(Boolean);
}

/** What each `curl` printed, or else its exit code. */
async function curl(id, ...lines) {
  const script = lines
    .map((line) => `curl -s --noproxy '*' ${line} || echo -n "exit $?"; echo`)
    .join('\n');
  return (await stack.sh(id, script)).split('\n');
}

async function withCertificate(request) {
  const id = await stack.create(request);
  await call('file.write', { id, path: '/tmp/ca', data: readFileSync(internet.certPath, 'utf8') });
  return id;
}

const links = async () => (await internet.host.sh('ip -oneline link')).match(/ offshoot\w+/g) ?? [];

describe.skipIf(obstacle)('with a network', () => {
  beforeAll(async () => {
    internet = await Internet.start();
    await internet.echo(internet.host);
    stack = await startStack({
      booted: true,
      namespace: internet.host,
      env: {
        OFFSHOOT_NETWORK: 'on',
        OFFSHOOT_DNS_SERVERS: AT.dns,
        OFFSHOOT_POOL_SIZE: `${POOL_SIZE}`,
        OFFSHOOT_NETWORK_ALLOW: '10.9.0.0/16',
        OFFSHOOT_NETWORK_DENY: AT.closed,

        NODE_EXTRA_CA_CERTS: internet.certPath,
        OFFSHOOT_LOG_LEVEL: 'debug',
        OFFSHOOT_SAMPLE_MS: '1000',
      },
    });
  });
  afterEach(() => stack.deleteAll());
  afterAll(async () => {
    await stack?.stop();
    internet?.close();
  });

  test('by default a sandbox reaches the internet by name, and not the host, a neighbour or a private range', async () => {
    const [id, neighbour] = [await withCertificate({}), await stack.create()];
    expect(
      await curl(id, 'http://api.test/', '--cacert /tmp/ca https://other.test/', 'none.test'),
    ).toEqual([...['hello', 'hello', 'exit 6']]);
    expect(internet.requests.at(-1).from).toBe(AT.host);
    const slot = /inet (240\S+) peer/.exec(inSlot(neighbour, 'ip', 'address'))[1];
    const inside = [AT.private, AT.closed, AT.host, '240.111.0.1', '192.0.0.1', slot];
    expect(await reached(id, AT.api, AT.far, AT.mirror, ...inside)).toEqual([
      AT.api,
      AT.far,
      AT.mirror,
    ]);

    const set = JSON.parse(inSlot(id, 'nft', '--json', 'list', 'set', 'inet', 'slot', 'allowed'))
      .nftables[1].set;
    const allowed = set.elem.map(({ range, prefix, ...one }, at) =>
      range
        ? { first: parseCidr(range[0]).first, last: parseCidr(range[1]).first }
        : parseCidr(prefix ? `${prefix.addr}/${prefix.len}` : (set.elem[at] ?? one)),
    );
    const isOpen = (text) =>
      allowed.some(
        ({ first, last }) => first <= parseCidr(text).last && parseCidr(text).first <= last,
      );
    const closed = [
      '0.0.0.0/8',
      '10.0.0.0/13',
      '100.64.0.0/10',
      '127.0.0.0/8',
      '169.254.0.0/16',
      '172.16.0.0/12',
    ];
    expect([...closed, '192.168.0.0/16', '224.0.0.0/3', '1.0.0.0/8'].filter(isOpen)).toEqual([
      '1.0.0.0/8',
    ]);
  });

  test('a guest that takes another address gets nothing through, and nobody outside gets in', async () => {
    const id = await stack.create();
    await stack.sh(id, 'ip address add 203.0.113.99/32 dev eth0', { user: 'root' });
    const before = internet.requests.length;
    expect(await curl(id, `--interface 203.0.113.99 -m 2 ${AT.api}`)).toEqual(['exit 28']);
    expect(internet.requests).toHaveLength(before);
    const rules = await internet.host.sh('nft list table inet offshoot');
    expect(rules).toContain('oifname "offshoot*" ct state != { established, related } drop');
    expect(rules).toContain('iifname "offshoot*" oifname "offshoot*" drop');
  });

  test('the narrowest range decides, and a change cuts an open connection at once', async () => {
    const network = { mode: 'internet', deny: ['203.0.113.0/24'], allow: [AT.api] };
    const id = await stack.create({ network });
    expect(await reached(id, AT.api, AT.other, AT.far)).toEqual([AT.api, AT.far]);
    const talk = `exec 3<>/dev/tcp/${AT.far}/${ECHO_PORT}; while read -r line; do echo $line >&3; read -r back <&3 || exit 9; echo $back; done`;
    const { commandId } = await call('command.start', { id, script: talk, openStdin: true });
    await call('command.write', { id, commandId, data: 'one\n' });
    await waitFor(
      async () => (await call('command.read', { id, commandId })).stdout.totalBytes === 4,
    );

    await stack.cli('update', id, '--allow', '203.0.113.0/24', '--deny', AT.api);
    await call('command.write', { id, commandId, data: 'two\n' });
    const { exit, stdout } = await waitFor(async () => {
      const read = await call('command.read', { id, commandId });
      return read.done && read;
    });
    expect([exit.exitCode, stdout.totalBytes]).toEqual([9, 4]);
    expect(await reached(id, AT.api, AT.other, AT.far)).toEqual([AT.other]);
    await call('sandbox.update', { id, network: { mode: 'off' } });
    const asked = internet.questions.length;
    expect(await reached(id, AT.api, AT.other, 'api.test')).toEqual([]);
    expect(internet.questions).toHaveLength(asked);
  });

  test('a policy holds through a fork, a pause and the crash of vm-host, and the next sandbox has its own', async () => {
    const id = await stack.create({ network: { allow: [AT.api, 'other.test'] } });
    const [child] = (await call('sandbox.fork', { id })).sandboxes;
    const [cut] = (await call('sandbox.fork', { id, network: { mode: 'off' } })).sandboxes;
    await call('sandbox.pause', { id });
    await call('sandbox.update', { id, network: { allow: [AT.far] } });
    await call('sandbox.resume', { id });
    await stack.restart('vm-host-1');
    const all = [AT.api, AT.far];
    expect(await waitFor(() => reached(id, ...all))).toEqual([AT.far]);
    expect([await reached(child.id, ...all), await reached(cut.id, ...all)]).toEqual([
      [AT.api],
      [],
    ]);
    expect(await curl(child.id, 'other.test')).toEqual(['hello']);
    for (let round = 0; round < 3; round++) {
      await stack.deleteAll();
      expect(await reached(await stack.create(), ...all)).toEqual(all);
    }
  });

  test('a name opens its own web ports and nothing else, and no other name is even looked up', async () => {
    const id = await withCertificate({ network: { allow: ['API.test.', '*.api.test'] } });
    internet.questions.length = 0;
    const toProxy = (name) =>
      `--connect-to ${name}:443:192.0.0.1:443 --cacert /tmp/ca https://${name}`;
    const answers = await curl(
      id,
      ...[
        'api.test',
        '--cacert /tmp/ca https://v2.api.test',
        'leak.other.test',
        `-H "Host: api.test" ${AT.api}`,
      ],
      ...[toProxy('other.test'), '-H "Host: other.test" api.test', 'rebound.api.test'],
    );
    expect(answers).toEqual([
      ...['hello', 'hello', 'exit 6', 'exit 7', 'exit 35'],
      expect.stringMatching(/does not allow \\"other.test/),
      expect.stringMatching(/does not allow \\"rebound/),
    ]);
    expect(await reached(id, 'api.test', AT.api)).toEqual([]);
    expect(internet.questions.filter((name) => name.includes('other'))).toEqual([]);
  });

  test('a policy is enforced or refused, and a refusal leaves nothing behind', async () => {
    for (const [network, message] of [
      [{ allowInternet: false }, /allowInternet/],
      [{ mode: 'none' }, /network\.mode/],
      [{ mode: 'off', allow: ['api.test'] }, /"off" takes no/],
      [{ mode: 'internet', allow: ['api.test'] }, /needs the mode "allowlist"/],
      [{ deny: ['api.test'] }, /must be an IPv4 address/],
      [{ allow: ['203.0.113.1/24'] }, /must be an IPv4 address/],
      [{ allow: ['2001:db8::/32'] }, /no IPv6/],
      [{ allow: [AT.private] }, /closed to every sandbox/],
      [{ allow: [AT.host] }, /closed to every sandbox/],
    ]) {
      await expect(stack.create({ network }), JSON.stringify(network)).rejects.toThrow(message);
    }
    const id = await stack.create({ network: { allow: [AT.api] } });
    await expect(call('sandbox.update', { id, network: { allow: [AT.private] } })).rejects.toThrow(
      'closed',
    );
    expect((await call('sandbox.get', { id })).network.allow).toEqual([AT.api]);
    expect(await reached(id, AT.api, AT.private, AT.far)).toEqual([AT.api]);
    await stack.deleteAll();
    await waitFor(async () => expect(await links()).toHaveLength(POOL_SIZE));
  });

  test('a secret reaches its hosts alone, and is in no guest memory, snapshot, log, trace or database', async () => {
    const value = `sk-${randomBytes(16).toString('hex')}`;
    const [traceId, spanId] = [16, 8].map((bytes) => randomBytes(bytes).toString('hex'));
    const traced = { traceparent: `00-${traceId}-${spanId}-01` };
    const secret = { name: 'model', value, hosts: ['api.test', 'forged.test'] };
    await stack.client.call('secret.set', secret, traced);
    const { id } = await stack.client.call(
      'sandbox.create',
      { template: 'base', secrets: ['model'] },
      traced,
    );
    await call('file.write', {
      id,
      path: '/tmp/ca',
      data: readFileSync(internet.certPath, 'utf8'),
    });

    internet.requests.length = 0;
    const answers = await curl(
      id,
      ...['-H "Authorization: Bearer dummy" https://api.test/', '-d body api.test/sum'],
      ...[
        '--cacert /tmp/ca https://other.test/',
        '--compressed -D /tmp/head https://api.test/echo',
      ],
      ...[
        '-H "Host: other.test" https://api.test/',
        'https://forged.test/',
        '-X TRACE https://api.test/',
      ],
    );
    const seen = internet.requests.map(({ secure, headers }) => [
      secure,
      headers.host,
      headers.authorization,
    ]);
    const bearer = `Bearer ${value}`;
    expect(seen).toEqual([
      ...[
        [true, 'api.test', bearer],
        [false, 'api.test', bearer],
      ],
      ...[
        [true, 'other.test', undefined],
        [true, 'api.test', bearer],
      ],
    ]);
    expect(answers).toEqual([
      ...['hello', expect.stringMatching(/^230d8358/), 'hello'],
      expect.stringContaining(`"Bearer ${'*'.repeat(value.length)}"`),
      ...[/for another host/, /forged.test cannot be reached \(ERR_TLS_CERT/, /TRACE/].map((text) =>
        expect.stringMatching(text),
      ),
    ]);
    const python =
      'import urllib.request as r; print(r.urlopen("https://api.test").read().decode())';
    expect(await stack.sh(id, `python3 -c '${python}'`)).toBe('hello');

    // Every page that the guest has written is in the pause's layers, which its node keeps as they are.
    const mark = randomBytes(12).toString('hex');
    await stack.sh(id, `echo ${mark} >/dev/shm/mark`);
    await stack.client.call('sandbox.pause', { id, durable: true }, traced);
    const holding = (text) =>
      readdirSync(stack.home, { withFileTypes: true })
        .filter((entry) => entry.isDirectory())
        .flatMap(({ name }) => {
          const dir = join(stack.home, name);
          const words = ['-rlaF', '--exclude-dir=run', '--devices=skip', text, dir];
          return execFileSync('sh', ['-c', 'grep "$@" || :', 'grep', ...words], {
            encoding: 'utf8',
          }).split('\n');
        })
        .filter(Boolean);
    expect(holding(mark)).toContainEqual(expect.stringMatching(/layers\/\w+\.lsmt$/));
    for (const text of [value, Buffer.from(value).toString('base64').slice(0, 40)])
      expect(holding(text)).toEqual([]);
    const shown = [
      call('trace.get', { traceId }),
      call('audit.list'),
      call('secret.list'),
      call('sandbox.get', { id }),
    ];
    expect(JSON.stringify(await Promise.all(shown))).not.toContain(value);

    const [child] = (await call('sandbox.fork', { id })).sandboxes;
    const sent = async (url) => (await curl(child.id, url), internet.requests.at(-1).headers);
    await call('secret.set', {
      ...secret,
      value: 'rotated-value',
      header: 'X-Api-Key',
      httpsOnly: true,
    });
    await waitFor(async () =>
      expect(await sent('https://api.test')).toMatchObject({ 'x-api-key': 'rotated-value' }),
    );
    expect(await sent('api.test')).not.toHaveProperty('x-api-key');
    await call('sandbox.update', { id: child.id, network: { allow: ['other.test'] } });
    expect((await curl(child.id, 'https://api.test'))[0]).toContain('does not allow');
    await call('sandbox.update', { id: child.id, network: {} });
    await stack.cli('secret', 'rm', 'model');
    await waitFor(async () =>
      expect(await sent('--cacert /tmp/ca https://api.test/')).not.toHaveProperty('x-api-key'),
    );
  });

  test("E2B's rules allow, deny and add headers, change live, and are kept encrypted", async () => {
    const { OFFSHOOT_URL: apiUrl, OFFSHOOT_API_KEY: apiKey } = stack.variables;
    const [at, value, literal] = [
      { apiUrl, apiKey },
      randomBytes(8).toString('hex'),
      'as it stands',
    ];
    await Secret.create('unbound', value, at);
    const setting = (headers) => ({ 'api.test': [{ transform: { headers } }] });
    const box = await Sandbox.create({
      ...at,
      network: {
        allowOut: ['api.test', AT.far],
        denyOut: ['0.0.0.0/0'],
        rules: setting({ Authorization: `Key ${Secret.fill('unbound')}`, 'X-Plain': literal }),
      },
    });
    const id = box.sandboxId;
    expect(await reached(id, AT.other, AT.far)).toEqual([AT.far]);
    const [echoed] = await curl(id, 'https://api.test/echo');
    expect(internet.requests.at(-1).headers.authorization).toBe(`Key ${value}`);
    expect(JSON.parse(echoed)).toMatchObject({
      authorization: `Key ${'*'.repeat(16)}`,
      'x-plain': literal,
    });
    expect(JSON.stringify(await call('sandbox.get', { id }))).not.toContain(literal);

    await box.updateNetwork({ denyOut: [AT.far], rules: setting({ 'X-Plain': 'changed' }) });
    expect(await reached(id, AT.other, AT.far)).toEqual([AT.other]);
    await waitFor(async () => (await curl(id, 'api.test/echo'))[0].includes('changed'));
    expect(internet.requests.at(-1).headers.authorization).toBeUndefined();

    await call('secret.set', { name: 'bound', value, hosts: ['api.test'] });
    const headers = [{ host: 'other.test', name: 'X-Key', value: '{secret:bound}' }];
    await expect(call('sandbox.update', { id, headers })).rejects.toThrow(
      /not bound to other.test/,
    );
    await expect(stack.create({ secrets: ['unbound'] })).rejects.toThrow(/bound to no host/);
    await expect(call('sandbox.update', { id: await stack.create(), headers: [] })).rejects.toThrow(
      /does not trust/,
    );
    for (const name of ['bound', 'unbound']) await call('secret.delete', { name });
  });

  test('limits on the network, the disk and the CPU hold, change live, and show in the metrics', async () => {
    const id = await stack.create({ limits: { networkMibPerSecond: 1, diskMibPerSecond: 2 } });
    // A limit sets a least time, which no load on the machine can shorten.
    const msOf = async (script) => {
      const startMs = performance.now();
      await stack.sh(id, script);
      return performance.now() - startMs;
    };
    expect(await msOf(`curl -s -o /dev/shm/got api.test/bytes/${3 << 20}`)).toBeGreaterThan(2500);
    expect(await msOf('curl -s --data-binary @/dev/shm/got api.test/sum')).toBeGreaterThan(2500);
    expect(await msOf('dd if=/dev/zero of=/tmp/a bs=256k count=24 oflag=direct')).toBeGreaterThan(
      2500,
    );

    await stack.cli(
      'update',
      id,
      '--network-rate',
      'none',
      '--disk-rate',
      'none',
      '--disk-iops',
      '20',
    );
    expect(inSlot(id, 'tc', 'qdisc')).not.toContain('tbf');
    expect(await msOf('dd if=/dev/zero of=/tmp/a bs=4k count=60 oflag=direct')).toBeGreaterThan(
      2500,
    );
    const from = (await call('sandbox.update', { id, limits: { diskIops: null, cpuPercent: 20 } }))
      .updatedAt;
    await call('command.start', { id, script: 'while :; do :; done' });
    const busy = await waitFor(async () => {
      const { samples } = await call('sandbox.metrics', { id, from });
      return samples.length > 4 && samples.slice(1);
    });
    const sum = (samples, of) => samples.reduce((total, each) => total + of(each), 0);
    const cpuPercent =
      sum(busy, (each) => each.cpuPercent * each.intervalMs) / sum(busy, (each) => each.intervalMs);
    expect(cpuPercent).toBeGreaterThan(0);
    expect(cpuPercent).toBeLessThan(25);

    await call('sandbox.update', { id, limits: { cpuPercent: null } });
    await call('sandbox.pause', { id });
    const { samples } = await call('sandbox.metrics', { id });
    for (const field of ['networkReceivedBytes', 'networkSentBytes', 'diskWrittenBytes']) {
      expect(
        sum(samples, (each) => each[field]),
        field,
      ).toBeGreaterThan(3 << 20);
    }
    expect(Math.max(...samples.map((each) => each.memoryUsedBytes))).toBeGreaterThan(3 << 20);
    expect(await stack.cli('metrics', id)).toMatch(/^AT +CPU %.*\n20/);
  });

  test("a build's steps reach the internet", async () => {
    const steps = [{ type: 'run', command: 'curl -s api.test >/tmp/got' }];
    const job = await call('template.build', {
      name: 'fetched',
      from: 'base',
      steps,
      waitMs: 3600_000,
    });
    expect(job).toMatchObject({ state: 'succeeded' });
    expect(await stack.sh(await stack.create({ template: 'fetched' }), 'cat /tmp/got')).toBe(
      'hello',
    );
  });
});
