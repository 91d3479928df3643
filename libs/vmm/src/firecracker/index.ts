import { firecrackerVersion } from '@offshoot/assets';
import type { Blockd } from '@offshoot/block-client';
import type { VmmDriver } from '../driver';
import { hostCpuFeatures } from '../host-cpu';
import { Jails } from '../jails';
import { FirecrackerVm } from './firecracker-vm';
import { launch, rejoin } from './launch';

const STEP_TIMEOUT_MS = 120_000;

export interface FirecrackerOptions {
  binary: string;
  jailer: string;
  runDir: string;
  blockd: Blockd;
  timeoutScale: number;
}

/** Stock Firecracker under its jailer, on either block front end. It needs root and KVM. */
export async function createFirecrackerDriver(options: FirecrackerOptions): Promise<VmmDriver> {
  const { binary, jailer, blockd } = options;
  if (process.getuid?.() !== 0) throw new Error("Firecracker's jailer needs root");
  const timeoutMs = STEP_TIMEOUT_MS * options.timeoutScale;
  const jails = new Jails(options.runDir);
  return Promise.resolve<VmmDriver>({
    identity: {
      name: 'firecracker',
      version: firecrackerVersion(binary),
      accelerator: 'kvm',
      cpuFeatures: hostCpuFeatures(),
    },
    async spawn(shape) {
      // During a capture the cgroup also pays for the diff, which can be as large as the guest.
      const jail = await jails.create({ ...shape, memoryMib: 2 * shape.memoryMib });
      try {
        return new FirecrackerVm(await launch(jail, { binary, jailer, shape, timeoutMs }), blockd);
      } catch (error) {
        await jail.destroy();
        throw error;
      }
    },
    adopt: (record) =>
      jails.adopt(record.id, record.pid, async (jail) => {
        return new FirecrackerVm(await rejoin(jail, record, timeoutMs), blockd, 'adopted');
      }),
    killAllBut: (ids) => jails.killAllBut(ids),
  });
}
