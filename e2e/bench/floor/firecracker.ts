import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { linkSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { dirname, join } from 'node:path';
import { GuestClient } from '@offshoot/guest-client';
import { waitFor } from '@offshoot/testing';
import { bare } from '@offshoot/vmm';
import { kill, type SpawnBare } from './bare-vm';

const { FILES } = bare;

/** A snapshot records absolute paths and a tap's name, so even a bare restore needs its own root. */
const ENTER = `set -e; cd "$1"; cp "$2" firecracker; mkdir dev; mount --rbind /dev dev
ip tuntap add ${bare.TAP} mode tap
exec chroot . /firecracker --api-sock /api.sock --level Off`;

/** Firecracker with no jailer, on hard links to the plain files. */
export function bareFirecracker(binary: string): SpawnBare {
  return async ({ disk, memory }, captureInto) => {
    const root = mkdtempSync(join(dirname(disk), 'vm-'));
    linkSync(disk, join(root, FILES.disk));
    linkSync(memory, join(root, FILES.memory));
    if (captureInto) linkSync(captureInto, join(root, FILES.diff));
    for (const name of bare.SPARES) writeFileSync(join(root, name), Buffer.alloc(bare.SPARE_BYTES));
    const child = spawn('unshare', ['--mount', '--net', 'sh', '-c', ENTER, 'bare', root, binary], {
      stdio: 'ignore',
    });

    async function open(name: string) {
      const socket = connect(join(root, name));
      await once(socket, 'connect');
      return socket;
    }
    const api = new bare.FirecrackerApi(() => open('api.sock'));
    const agent = new GuestClient(async () => {
      const socket = await open(FILES.vsock);
      if (await bare.requestPort(socket, bare.AGENT_PORT)) return socket;
      throw new Error('the agent does not listen yet');
    });
    await waitFor(() => api.call('GET', '/'));
    return {
      agent,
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
        await api.call('PATCH', '/vm', { state: 'Paused' });
        await api.call('PUT', '/snapshot/create', {
          snapshot_type: 'Diff',
          snapshot_path: `/${FILES.savedState}`,
          mem_file_path: `/${FILES.diff}`,
        });
        await api.call('PATCH', '/vm', { state: 'Resumed' });
        return readFileSync(join(root, FILES.savedState));
      },
      async end() {
        await kill(child, agent);
        rmSync(root, { recursive: true });
      },
    };
  };
}
