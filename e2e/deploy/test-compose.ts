// `npm run test:compose`: deploy/compose.yaml, run from images that are made on this machine.
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { NodeStatus, Sandbox } from '@offshoot/contracts';
import { waitFor } from '@offshoot/testing';
import { ComposeProject } from './compose-project';
import { makeImages, withEngine } from './engine';

/** Not the defaults, which a developer's own cluster may hold. */
const PORTS = {
  GATEWAY_PORT: '17700',
  PROXY_PORT: '17710',
  NATS_PORT: '14222',
  TRACES_PORT: '26686',
};

const SANDBOX_TIMEOUT_SECONDS = 7200;

/** Answers with a word that is in its memory alone, and with how often it has been asked. */
const WITNESS = `mkfifo /tmp/ask /tmp/answer; n=0
while read -r _ </tmp/ask; do n=$((n + 1)); echo "$1 $n" >/tmp/answer; done`;
const ASK = 'until [ -p /tmp/answer ]; do sleep 0.1; done; echo >/tmp/ask; cat /tmp/answer';

const LIST_OVER_NATS = `import { connect } from '@offshoot/sdk';
const client = await connect({ transport: 'nats' });
console.log((await client.call('sandbox.list', {})).sandboxes[0].id);
await client.close();`;

interface Trace {
  processes: Record<string, { serviceName: string }>;
}

async function step<T>(claim: string, work: () => Promise<T>): Promise<T> {
  const startMs = performance.now();
  const result = await work();
  console.log(`ok  ${claim} (${((performance.now() - startMs) / 1000).toFixed(0)} s)`);
  return result;
}

async function exercise(project: ComposeProject, scratch: string, smallImage: string) {
  const readyNodes = async () =>
    (await project.cliJson<NodeStatus[]>('node', 'ls')).filter(({ state }) => state === 'ready');
  const bothReady = () => waitFor(async () => (await readyNodes()).length === 2);
  await step(
    'the image is built, every container is healthy, and two nodes are ready',
    async () => {
      await project.up();
      await project.logIn();
      await bothReady();
      assert.deepEqual(
        (await readyNodes()).map(({ offline }) => offline),
        [null, null],
      );
    },
  );

  const word = randomUUID();
  let asked = 0;
  const id = await step('a sandbox starts', () =>
    project.cli('create', 'base', '--timeout', `${SANDBOX_TIMEOUT_SECONDS}`),
  );
  const inspect = (which = id) => project.cliJson<Sandbox>('inspect', which);
  const ask = (which: string) => project.cli('exec', which, '--', 'sh', '-c', ASK);
  const witnessLives = async () => assert.equal(await ask(id), `${word} ${++asked}`);
  await project.cli('exec', '--detach', id, '--', 'sh', '-c', WITNESS, 'sh', word);
  await witnessLives();
  const origin = (await inspect()).nodeId;
  const other = origin === 'node-1' ? 'node-2' : 'node-1';

  await step('a platform reaches it over NATS, and so does the CLI in a container', async () => {
    const script = ['--import', 'tsx', '--input-type=module', '-e', LIST_OVER_NATS];
    assert.equal(await project.run(process.execPath, ...script), id);
    assert.equal(await project.compose('run', '--rm', '-T', 'cli', 'ls', '--quiet'), id);
  });

  await step('paused durably, it resumes on the other node while its own is down', async () => {
    await project.cli('pause', id, '--durable');
    assert.equal((await inspect()).durability, 'store');
    await project.compose('stop', origin);
    await project.cli('resume', id);
    assert.equal((await inspect()).nodeId, other);
    await witnessLives();
    await project.compose('start', origin);
    await bothReady();
  });

  await step('the trace viewer has that resume, from the gateway to the node', async () => {
    const query = new URLSearchParams({ service: 'gateway', operation: 'gateway.sandbox.resume' });
    const url = `http://127.0.0.1:${PORTS.TRACES_PORT}/api/traces?${query.toString()}`;
    await waitFor(async () => {
      const answer = await project.run('curl', '-fsS', '--noproxy', '*', url);
      const [trace] = (JSON.parse(answer) as { data: Trace[] }).data;
      const services = Object.values(trace?.processes ?? {}).map((one) => one.serviceName);
      for (const name of ['gateway', 'scheduler', 'snapshot-store', 'vm-host']) {
        assert.ok(services.includes(name), `${name} is not among ${services.join(', ')}`);
      }
    });
  });

  await step('a spread fork puts a copy with its process on each node', async () => {
    const copies = (await project.cli('fork', id, '--count', '2', '--spread')).split('\n');
    const nodes = await Promise.all(copies.map(async (copy) => (await inspect(copy)).nodeId));
    assert.deepEqual(nodes.sort(), ['node-1', 'node-2']);
    for (const copy of copies) assert.equal(await ask(copy), `${word} ${asked + 1}`);
    await project.cli('rm', ...copies);
  });

  await step('a drain moves it with its process', async () => {
    assert.equal(await project.cli('node', 'drain', other), `${id} ${origin}`);
    await witnessLives();
    await project.cli('node', 'undrain', other);
  });

  await step("a restart of its node's container pauses it, and it resumes there", async () => {
    await project.compose('restart', '--no-deps', origin);
    await bothReady();
    assert.equal((await inspect()).state, 'paused');
    await project.cli('resume', id, '--node', origin);
    await witnessLives();
  });

  await step('an image is converted, and runs', async () => {
    const archive = join(scratch, 'image.tar');
    await project.run('docker', 'save', '--output', archive, smallImage);
    await project.cli('template', 'pull', `docker-archive:${archive}`, '--name', 'small');
    assert.equal(await project.cli('run', 'small', '--', 'echo', word), word);
  });

  await step('`down` pauses the sandbox, and after `up` the same key resumes it', async () => {
    await project.compose('down');
    await project.up();
    await bothReady();
    assert.equal((await inspect()).state, 'paused');
    await project.cli('resume', id, '--node', origin);
    await witnessLives();
  });

  await step('its process outlives a crash of vm-host', async () => {
    const pidOfOrigin = async () => (await readyNodes()).find((node) => node.id === origin)?.pid;
    const pid = await pidOfOrigin();
    await project.compose('exec', '-T', origin, 'sh', '-c', `kill -KILL ${pid}`);
    await waitFor(async () => ![pid, undefined].includes(await pidOfOrigin()));
    await witnessLives();
  });

  await step(
    "killed, its node's container loses it, and its last pause brings it back",
    async () => {
      await project.compose('kill', origin);
      await project.compose('start', origin);
      await waitFor(async () => (await inspect()).state === 'lost');
      await project.cli('resume', id, '--recover');
      // It was asked twice since that pause.
      asked -= 2;
      await witnessLives();
      await project.cli('rm', id);
    },
  );
}

await withEngine(async (engine) => {
  const images = await makeImages(engine, 'all');
  const scratch = await mkdtemp(join(tmpdir(), 'offshoot-compose-'));
  const project = new ComposeProject(engine, scratch, { ...images, ...PORTS });
  try {
    await exercise(project, scratch, images.REDIS_IMAGE ?? '');
  } catch (error) {
    console.error(await project.compose('logs', '--tail', '15').catch(String));
    throw error;
  } finally {
    await project.remove();
    await rm(scratch, { recursive: true, force: true });
  }
  await step('no container, volume or network is left', async () => {
    const filter = ['--quiet', '--filter', `label=com.docker.compose.project=${project.name}`];
    for (const list of [
      ['ps', '--all'],
      ['volume', 'ls'],
      ['network', 'ls'],
    ]) {
      assert.equal(await project.run('docker', ...list, ...filter), '');
    }
  });
});
