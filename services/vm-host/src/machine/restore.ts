import { incompatibility, OffshootError } from '@offshoot/contracts';
import { inSpan } from '@offshoot/telemetry';
import type { Snapshot } from '../storage/device-state';
import { newIdentity } from './identity';
import { Machine, type Host, type Launch } from './machine';

/** A guest that is new gets an identity, and `env` on top of its snapshot's. */
export interface Clone {
  sandboxId: string;
  env: Record<string, string>;
}

/** Returns once the guest has answered. The caller holds the snapshot's layers meanwhile. */
export function restore(host: Host, snapshot: Snapshot, clone: Clone | null): Promise<Machine> {
  const { manifest, deviceState } = snapshot;
  const { shape, origin } = manifest;
  const problem = incompatibility(manifest.vmm, host.vmm);
  if (problem) throw new OffshootError('incompatible', `the snapshot cannot run here: ${problem}`);
  const defaults = { ...manifest.defaults, env: { ...manifest.defaults.env, ...clone?.env } };
  const fromTemplate = origin.kind === 'boot' || origin.kind === 'named';
  const bootKey = origin.kind === 'boot' ? origin.key : manifest.bootKey;
  const spec = { ...manifest, defaults, bootKey, parentId: manifest.id, fromTemplate };
  const launch: Launch = (vm, served) =>
    inSpan('restore guest', () => vm.restore({ shape, deviceState, ...served }));
  return Machine.start(
    host,
    spec,
    launch,
    clone ? newIdentity(clone.sandboxId, defaults) : undefined,
  );
}
