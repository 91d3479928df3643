import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { copyFileSync, linkSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { dirname, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { GuestClient } from '@offshoot/guest-client';
import { TIMEOUT_SCALE, waitFor } from '@offshoot/testing';
import { bare } from '@offshoot/vmm';
import { kill, type SpawnBare, type SpawnBareBoot } from './bare-vm';

const { FILES } = bare;
const BOOT_MS = 60_000 * TIMEOUT_SCALE;
const BOOT_POLL_MS = 2;

/** A snapshot records absolute paths and a tap's name, so even a bare restore needs its own root. */
const ENTER = `set -e; cd "$1"; cp "$2" firecracker; mkdir dev; mount --rbind /dev dev
ip tuntap add ${bare.TAP} mode tap
exec chroot . /firecracker --api-sock /api.sock --level Off`;

/** Firecracker with no jailer, in a folder beside `disk` that `fill` gives its other files. */
async function launch(binary: string, disk: string, fill: (root: string) => void) {
  const root = mkdtempSync(join(dirname(disk), 'vm-'));
  linkSync(disk, join(root, FILES.disk));
  fill(root);
  for (const name of bare.SPARES) writeFileSync(join(root, name), Buffer.alloc(bare.SPARE_BYTES));
  const child = spawn('unshare', ['--mount', '--net', 'sh', '-c', ENTER, 'bare', root, binary], {
    stdio: 'ignore',
  });

  async function open(name: string) {
    const socket = connect(join(root, name));
    await once(socket, 'connect');
    return socket;
  }
  async function channel() {
    const socket = await open(FILES.vsock);
    if (await bare.requestPort(socket, bare.AGENT_PORT)) return socket;
    socket.destroy();
    throw new Error('the agent does not listen yet');
  }
  const api = new bare.FirecrackerApi(() => open('api.sock'));
  const agent = new GuestClient(channel);
  await waitFor(() => api.call('GET', '/'));
  async function end() {
    await kill(child, agent);
    rmSync(root, { recursive: true });
  }
  return { root, api, agent, channel, end };
}

/** Firecracker with its machine described, and not started. */
export function bareFirecrackerBoot(binary: string): SpawnBareBoot {
  return async ({ shape, disk, kernel, initramfs }) => {
    const { api, agent, channel, end } = await launch(binary, disk, (root) => {
      copyFileSync(kernel, join(root, FILES.kernel));
      copyFileSync(initramfs, join(root, FILES.initramfs));
    });
    for (const [path, body] of bare.machineResources(shape)) await api.call('PUT', path, body);
    async function boot() {
      await api.call('PUT', '/actions', { action_type: 'InstanceStart' });
      // A pause that grew would count against the floor.
      const deadline = performance.now() + BOOT_MS;
      while (performance.now() < deadline) {
        const socket = await channel().catch(() => sleep(BOOT_POLL_MS));
        if (socket) return void socket.destroy();
      }
      throw new Error('the bare guest did not boot');
    }
    return { agent, boot, end };
  };
}

/** Firecracker on hard links to the plain files, waiting for state. */
export function bareFirecracker(binary: string): SpawnBare {
  return async ({ disk, memory }, captureInto) => {
    const { root, api, agent, end } = await launch(binary, disk, (dir) => {
      linkSync(memory, join(dir, FILES.memory));
      if (captureInto) linkSync(captureInto, join(dir, FILES.diff));
    });
    async function save(type: 'Diff' | 'Full') {
      await api.call('PATCH', '/vm', { state: 'Paused' });
      await api.call('PUT', '/snapshot/create', {
        snapshot_type: type,
        snapshot_path: `/${FILES.savedState}`,
        mem_file_path: `/${FILES.diff}`,
      });
      await api.call('PATCH', '/vm', { state: 'Resumed' });
      // A snapshot makes the guest forget its connections.
      agent.reconnect();
    }
    return {
      agent,
      saveWhole: () => save('Full'),
      async restore(deviceState) {
        writeFileSync(join(root, FILES.loadedState), deviceState);
        await api.call('PUT', '/snapshot/load', {
          snapshot_path: `/${FILES.loadedState}`,
          mem_backend: { backend_type: 'File', backend_path: `/${FILES.memory}` },
          track_dirty_pages: true,
          resume_vm: true,
        });
      },
      async capture() {
        await save('Diff');
        return readFileSync(join(root, FILES.savedState));
      },
      end,
    };
  };
}
