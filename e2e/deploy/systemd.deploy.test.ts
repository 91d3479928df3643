import { execFileSync, spawnSync } from 'node:child_process';
import { appendFileSync, cpSync, mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { SERVICES } from '@offshoot/cluster-config';
import { dockerArchive, makeImage } from '@offshoot/test-images';
import { findProgram, scratchDir, waitFor } from '@offshoot/testing';
import { SystemdMachine } from './systemd-machine';

const root = checkoutRoot();
const NODE = 'offshoot-node@a.service';
const UNITS = [
  ...['offshoot-nats', 'offshoot-redis'],
  ...SERVICES.filter((name) => name !== 'vm-host').map((name) => `offshoot@${name}`),
]
  .map((name) => `${name}.service`)
  .concat(NODE);

test('systemd-analyze finds no fault in the units, and would find one', () => {
  const dir = scratchDir(onTestFinished);
  cpSync(join(root, 'deploy/systemd/etc/systemd/system'), dir, { recursive: true });
  const verify = () => {
    const env = { PATH: process.env.PATH, SYSTEMD_UNIT_PATH: `${dir}:` };
    const { error, status, stderr } = spawnSync('systemd-analyze', ['verify', ...UNITS], { env });
    if (error) throw new Error('this needs systemd-analyze', { cause: error });
    return { status, faults: `${stderr}`.split('\n').filter((line) => line.includes('offshoot')) };
  };
  expect(verify()).toEqual({ status: 0, faults: [] });
  appendFileSync(join(dir, 'offshoot@gateway.service.d/service.conf'), 'KillMood=process\n');
  expect(verify().faults.join()).toContain('KillMood');
});

const isRoot = process.getuid?.() === 0;
if (!isRoot) console.warn('skipped: only root can run the units under a systemd of their own');

describe.runIf(isRoot)('installed as docs/deployment.md says', () => {
  let machine: SystemdMachine;
  let id: string;
  const OFFSHOOT = '/opt/offshoot/bin/offshoot.js';
  const AS_CLIENT = `set -a; . /etc/offshoot/client/env; exec ${OFFSHOOT} "$@"`;
  const cli = (...words: string[]) => machine.run('sh', '-c', AS_CLIENT, 'sh', ...words);
  const systemctl = (...words: string[]) => machine.run('systemctl', ...words);
  const property = (unit: string, name: string) => systemctl('show', '--value', '-p', name, unit);
  const state = async () => JSON.parse(await cli('inspect', id, '--json')).state;
  const word = () => cli('exec', id, '--', 'cat', '/dev/shm/word');
  const nodeIsReady = () =>
    waitFor(async () => {
      const [{ pid, state }] = JSON.parse(await cli('node', 'ls', '--json'));
      return state === 'ready' && `${pid}` === (await property(NODE, 'MainPID'));
    });

  beforeAll(async () => {
    machine = new SystemdMachine();
    execFileSync(process.execPath, ['--import', 'tsx', 'deploy/docker/stage.ts'], { cwd: root });
    execFileSync('cp', ['-a', join(root, 'target/image'), join(machine.dir, 'opt')]);
    cpSync(join(root, 'deploy/systemd/etc'), join(machine.dir, 'etc'), { recursive: true });
    const s3 = `ExecStart=${findProgram('minio')} server --quiet --address=127.0.0.1:9000 /var/lib/s3`;
    const minio = 'Environment=MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CI_CD=on HOME=/var/tmp';
    machine.write('etc/systemd/system/s3.service', `[Service]\n${s3}\n${minio}\n`);
    const store = ['OFFSHOOT_STORE_URL=s3://bucket', 'OFFSHOOT_S3_ENDPOINT=http://127.0.0.1:9000'];
    const keys = ['AWS_ACCESS_KEY_ID=minioadmin', 'AWS_SECRET_ACCESS_KEY=minioadmin'];
    machine.write('etc/offshoot/store.env', [...store, ...keys, ''].join('\r\n'));
    const local = ['NATS_CONFIG=server-2.9.conf', 'OFFSHOOT_VMM=auto', 'OFFSHOOT_POOL_SIZE=0'];
    machine.write('etc/offshoot/local.env', [...local, ''].join('\n'));
    await machine.boot();

    mkdirSync(join(machine.dir, 'var/lib/s3/bucket'), { recursive: true });
    const here = ['nats', 'redis', 'gateway', 'host'].flatMap((flag) => [`--${flag}`, 'localhost']);
    await machine.run(
      OFFSHOOT,
      'cluster',
      'init',
      '/var/cluster',
      '--node',
      'a=localhost',
      ...here,
    );
    await machine.run('sh', '-c', 'cp -r /var/cluster/*/ /etc/offshoot/');
    await machine.run('systemd-sysusers', 'offshoot.conf');
    await systemctl('enable', '--now', 's3.service', ...UNITS);
    await nodeIsReady();
  });
  afterEach(({ task }) => {
    if (task.result?.state === 'fail') console.error(machine.log().slice(-20_000));
  });
  afterAll(() => machine?.destroy());

  test('the confined services run a sandbox and convert an image', async () => {
    id = await cli('create', 'base');
    await cli('exec', id, '--', 'sh', '-c', 'echo alive >/dev/shm/word');
    const archive = dockerArchive({ 'a:1': makeImage({ layers: [[{ path: 'a' }]] }) });
    writeFileSync(join(machine.dir, 'var/image.tar'), archive);
    await cli('template', 'pull', 'docker-archive:/var/image.tar', '--name', 'small');
    expect(await cli('template', 'ls')).toContain('small');
    for (const unit of UNITS) expect(await property(unit, 'NRestarts'), unit).toBe('0');
  });

  test("a service cannot read another's secrets", async () => {
    const user = ['--reuid=offshoot-metering', '--regid=offshoot-metering', '--clear-groups'];
    const read = (name: string) =>
      machine.run('setpriv', ...user, 'cat', `/etc/offshoot/${name}/tls.key`);
    expect(await read('metering')).toContain('PRIVATE KEY');
    for (const other of ['gateway', 'vm-host.a'])
      await expect(read(other)).rejects.toThrow('denied');
  });

  test('a guest outlives a crash of vm-host', async () => {
    await systemctl('kill', '--kill-who=main', '--signal=KILL', NODE);
    await nodeIsReady();
    expect(await property(NODE, 'NRestarts')).toBe('1');
    expect([await word(), await state()]).toEqual(['alive', 'running']);
  });

  test('when everything stops at once, the guest is paused first, and nothing is left', async () => {
    await systemctl('stop', ...UNITS);
    for (const unit of UNITS) expect(await property(unit, 'Result'), unit).toBe('success');
    const left = await machine.run('ps', '-e', '-o', 'comm=');
    expect(left).not.toMatch(/node|blockd|qemu|firecracker/);
    await systemctl('start', ...UNITS);
    await nodeIsReady();
    expect(await state()).toBe('paused');
    await cli('resume', id);
    expect(await word()).toBe('alive');
  });
});
