import { hash, randomBytes } from 'node:crypto';
import type { CommandDefaults } from '@offshoot/contracts';
import type { Identity } from '@offshoot/guest-client';

/** All that makes a new clone differ from its siblings. Only the entropy is new after a rewind. */
export function newIdentity(sandboxId: string, { user, cwd, env }: CommandDefaults): Identity {
  return {
    sandboxId,
    hostname: sandboxId,
    machineId: hash('sha256', `machine ${sandboxId}`).slice(0, 32),
    entropyHex: randomBytes(32).toString('hex'),
    env: { ...env, OFFSHOOT_SANDBOX_ID: sandboxId },
    user,
    cwd,
  };
}
