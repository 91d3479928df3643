import { execFile } from 'node:child_process';
import { existsSync, statfsSync } from 'node:fs';
import { dirname } from 'node:path';
import { promisify } from 'node:util';
import { loadAssets, setupCommand, type Assets } from '@offshoot/assets';
import { networkObstacle } from '@offshoot/network';
import { probeTools } from '@offshoot/rootfs';
import { probeMachine, select, type Capabilities, type Selection } from '@offshoot/vmm';
import { EXIT_FAILURE } from './exit-codes';
import { printResult, table, type JsonFlag } from './output';
import { Home } from './stack/home';
import { isAlive } from './stack/process-identity';
import { findBundle, findServer, serverVersion, type Server } from './stack/programs';
import { isServing, readRun } from './stack/run-record';

const GIB = 2 ** 30;
const LOW_DISK_GIB = 5;
const PROBE_TIMEOUT_MS = 30_000;
const SERVICES = ['gateway', 'scheduler', 'vm-host', 'snapshot-store', 'image-cache', 'metering'];

interface Check {
  name: string;
  /** `fail` means that no sandbox can run. */
  status: 'ok' | 'warn' | 'fail';
  detail: string;
  advice: string | null;
}

type Finding = string | { detail: string; advice: string };

const ADVICE: Record<keyof Capabilities, string> = {
  kvm: 'use bare metal, or a VM with nested virtualization, and an account that can open /dev/kvm',
  firecracker:
    'it needs KVM, root, and the release that set-up fetches or OFFSHOOT_FIRECRACKER names',
  qemu: `\`${setupCommand()}\` installs QEMU, which runs sandboxes where Firecracker cannot`,
  ublk: 'on Linux 6.5 or newer, run `modprobe ublk_drv`, and start the stack as root',
  fuse: 'install fuse3, and give this user /dev/fuse (in a container: --device /dev/fuse)',
};

function choice<const Value extends string>(variable: string, values: Value[]): Value {
  const given = process.env[variable]?.trim().toLowerCase() || 'auto';
  const value = values.find((known) => known === given);
  if (!value) throw new Error(`${variable} must be one of ${values.join(', ')}`);
  return value;
}

function describeServer(name: Server): Finding {
  const path = findServer(name);
  return `${serverVersion(path).join('.')} at ${path}`;
}

function describeUser(): Finding {
  if (process.getuid?.() === 0) return 'root: each VM gets a uid and a cgroup of its own';
  return {
    detail: 'not root: VMs run as you, with no uid or cgroup of their own',
    advice: 'start the stack as root to confine and limit each VM',
  };
}

async function describeNetwork(): Promise<Finding> {
  const wanted = choice('OFFSHOOT_NETWORK', ['auto', 'on', 'off']);
  if (wanted === 'off') return 'sandboxes have no egress, since OFFSHOOT_NETWORK is off';
  const obstacle = await networkObstacle();
  if (!obstacle) return 'each sandbox gets a namespace, a tap and NAT of its own';
  const detail = `sandboxes have no egress, and so no secrets: ${obstacle}`;
  if (wanted === 'on') throw new Error(detail);
  return {
    detail,
    advice: 'all else works; for egress, start the stack as root, with nftables installed',
  };
}

function describeDisk(home: Home): Finding {
  let dir = home.dir;
  while (!existsSync(dir)) dir = dirname(dir);
  const { bavail, bsize } = statfsSync(dir);
  const freeGib = (bavail * bsize) / GIB;
  const detail = `${freeGib.toFixed(1)} GiB free for ${home.dir}`;
  if (freeGib >= LOW_DISK_GIB) return detail;
  return { detail, advice: 'a pause may fail: free some space, or move OFFSHOOT_HOME' };
}

/** Only ever a warning, since `base` runs without these. */
async function describeConversion(): Promise<Finding> {
  try {
    const version = await probeTools();
    await promisify(execFile)('zstd', ['--version'], { timeout: PROBE_TIMEOUT_MS }).catch(() => {
      throw new Error('zstd does not run');
    });
    return `can be converted, with e2fsprogs ${version}, bubblewrap and zstd`;
  } catch (error) {
    return {
      detail: (error as Error).message,
      advice:
        'converting images needs e2fsprogs 1.47 or newer, zstd, and bubblewrap with root or user namespaces',
    };
  }
}

function describeStack(home: Home): Finding {
  const run = readRun(home);
  if (!run || !isServing(run)) return 'not up; `offshoot up` starts it';
  if (!isAlive(run.supervisor)) {
    return { detail: 'up, but its supervisor is gone', advice: '`offshoot up` starts it afresh' };
  }
  const ailing = run.processes.filter(({ state }) => state !== 'ready');
  if (ailing.length === 0) return `up, with ${run.processes.length} processes`;
  const detail = `up, but ${ailing.map(({ name, state }) => `${name} is ${state}`).join(', ')}`;
  return { detail, advice: `see ${home.path('logs')}` };
}

export async function doctor(flags: JsonFlag): Promise<void> {
  const checks: Check[] = [];
  const check = async (name: string, look: () => Finding | Promise<Finding>) => {
    try {
      const found = await look();
      if (typeof found !== 'string') checks.push({ name, status: 'warn', ...found });
      else checks.push({ name, status: 'ok', detail: found, advice: null });
    } catch (error) {
      checks.push({ name, status: 'fail', detail: (error as Error).message, advice: null });
    }
  };
  const found: { assets?: Assets; can?: Capabilities; selection?: Selection } = {};

  await check('set-up', async () => {
    found.assets = loadAssets();
    SERVICES.forEach(findBundle);
    found.can = await probeMachine(found.assets);
    return `done, with guest kernel ${found.assets.kernel.version}`;
  });
  await check('nats-server', () => describeServer('nats-server'));
  await check('redis-server', () => describeServer('redis-server'));
  const { can } = found;
  if (can) {
    for (const name of Object.keys(ADVICE) as (keyof Capabilities)[]) {
      const { usable, reason } = can[name];
      await check(name, () => (usable ? reason : { detail: reason, advice: ADVICE[name] }));
    }
    await check('sandboxes', () => {
      const { vmm, accelerator, frontEnd } = (found.selection = select(can, {
        vmm: choice('OFFSHOOT_VMM', ['auto', 'firecracker', 'qemu']),
        frontEnd: choice('OFFSHOOT_FRONT_END', ['auto', 'ublk', 'fuse']),
      }));
      const detail = `run on ${vmm} with ${accelerator} and ${frontEnd}`;
      if (accelerator === 'kvm') return detail;
      return {
        detail,
        advice: 'emulation is for development: it is slow, and no security boundary',
      };
    });
  }
  const home = new Home();
  await check('images', describeConversion);
  await check('user', describeUser);
  await check('network', describeNetwork);
  await check('disk', () => describeDisk(home));
  await check('stack', () => describeStack(home));

  const ok = checks.every(({ status }) => status !== 'fail');
  const rows = checks.flatMap(({ name, status, detail, advice }) => [
    [status, name, detail],
    ...(advice ? [['', '', `-> ${advice}`]] : []),
  ]);
  const verdict = ok ? 'Sandboxes can run here.' : 'No sandbox can run here yet.';
  const selection = found.selection ?? null;
  printResult(flags, { ok, selection, checks }, [...table(rows), '', verdict]);
  if (!ok) process.exitCode = EXIT_FAILURE;
}
