import { incompatibility, OffshootError, type MountedVolume } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import type { Snapshot } from '../storage/device-state';
import { requireEpisodes, VOLUMES_PROTOCOL } from './agent-protocols';
import type { Terms } from './confinement';
import type { Host } from './host';
import { newIdentity } from './identity';
import { Machine } from './machine';
import { startMachine, type Arrival, type Launch } from './start';

/** A guest that is new gets an identity, and `env` on top of its snapshot's. */
export interface Clone {
  sandboxId: string;
  env: Record<string, string>;
  stopProcesses?: boolean;
}

export interface Extras {
  terms?: Terms;
  /** Those of the snapshot, and then any new ones. */
  volumes?: MountedVolume[];
  berthFor?: Arrival['berthFor'];
}

export const defaultsOf = ({ defaults }: Snapshot['manifest'], clone: Clone | null) => ({
  ...defaults,
  env: { ...defaults.env, ...clone?.env },
});

export const isTemplate = ({ origin }: Snapshot['manifest']) =>
  origin.kind === 'boot' || origin.kind === 'named';

export const booting =
  ({ kernel, initramfs }: Host['assets']): Launch =>
  (vm, { shape, disk, memory }) =>
    inSpan('boot guest', () =>
      vm.boot({ shape, kernelPath: kernel.path, initramfsPath: initramfs.path, disk, memory }),
    );

/** Returns once the guest has answered. The caller holds the snapshot's layers meanwhile. */
export function restore(
  host: Host,
  { manifest, deviceState }: Snapshot,
  clone: Clone | null,
  { terms, volumes = manifest.volumes, berthFor }: Extras = {},
): Promise<Machine> {
  const { origin, agentProtocol } = manifest;
  const defaults = defaultsOf(manifest, clone);
  if (manifest.diskOnly && origin.kind !== 'boot') {
    const kernel = host.assets.kernel.version;
    const spec = { ...manifest, defaults, volumes, kernel, parentId: null, fromTemplate: false };
    const identity = newIdentity(clone?.sandboxId ?? origin.sandboxId, defaults);
    return startMachine(host, spec, booting(host.assets), { identity, terms });
  }

  const problem = incompatibility(manifest.vmm, host.vmm);
  if (problem) throw new OffshootError('incompatible', `the snapshot cannot run here: ${problem}`);
  if (agentProtocol < VOLUMES_PROTOCOL && volumes?.length) {
    throw new OffshootError('unsupported', 'volumes: the snapshot is from before there were any');
  }
  const stopProcesses = clone?.stopProcesses || undefined;
  if (stopProcesses) requireEpisodes(agentProtocol);
  const fromTemplate = isTemplate(manifest);
  const bootKey = origin.kind === 'boot' ? origin.key : manifest.bootKey;
  const spec = { ...manifest, defaults, volumes, bootKey, parentId: manifest.id, fromTemplate };
  const launch: Launch = (vm, served) =>
    inSpan('restore guest', () => vm.restore({ deviceState, ...served }));
  const identity = clone ? newIdentity(clone.sandboxId, defaults) : undefined;
  const arrival = { identity, stopProcesses, terms, berthFor, from: manifest };
  return startMachine(host, spec, launch, arrival);
}
