import { OffshootError } from '@offshoot/contracts';
import { Locks } from '@offshoot/redis';
import { inRedis } from '../../access/places';
import { wakesOnDemand } from '../../waker';
import { ifThere } from '../failures';
import type { Admitted, E2bParts } from '../parts';

const LEASE_MS = 10_000;
const ROOT = '/volume';
/** Marks a sandbox that exists for one request. */
const LABEL = 'offshoot.volume-request';

/** A sandbox that has the volume, and where. */
export interface Mounted {
  id: string;
  root: string;
}

/**
 * The host never mounts a guest's filesystem, so a request for a volume's files is carried out in
 * the sandbox that writes to it, or else in one that is made for the request.
 */
export class VolumeGuests {
  private readonly locks: Locks;

  constructor({ redis, scale }: E2bParts) {
    this.locks = new Locks(redis, inRedis.e2bVolumeTurns, LEASE_MS * scale);
  }

  /** With `write`, it returns once the change is the volume's, or its writer's. */
  use<T>(
    by: Admitted,
    name: string,
    mode: 'write' | 'copy',
    work: (at: Mounted) => Promise<T>,
  ): Promise<T> {
    if (mode === 'copy') return carryOut(by, name, mode, work);
    return this.locks.run(`${by.principal.project}:${name}`, () => carryOut(by, name, mode, work));
  }
}

async function carryOut<T>(
  { call }: Admitted,
  name: string,
  mode: 'write' | 'copy',
  work: (at: Mounted) => Promise<T>,
): Promise<T> {
  const { writerId } = await call('volume.get', { name });
  const writer =
    writerId === null ? undefined : await ifThere(call('sandbox.get', { id: writerId }));
  if (writer && !(LABEL in writer.labels)) {
    const { id, state, volumes } = writer;
    if ((state === 'paused' || state === 'lost') && !wakesOnDemand(writer)) {
      const message = `volume ${name} is held by sandbox ${id}, which is ${state}: resume or kill that`;
      throw new OffshootError('wrong_state', message);
    }
    return work({ id, root: volumes.find((each) => each.name === name)?.path ?? ROOT });
  }
  // A gateway that died left it, since we have the turn.
  if (writer && mode === 'write') await ifThere(call('sandbox.delete', { id: writer.id }));
  const { id } = await call('sandbox.create', {
    template: 'base',
    labels: { [LABEL]: name },
    onTimeout: 'delete',
    volumes: [{ name, path: ROOT, mode }],
  });
  let discard = true;
  try {
    const result = await work({ id, root: ROOT });
    discard = false;
    return result;
  } finally {
    await call('sandbox.delete', { id, discard });
  }
}
