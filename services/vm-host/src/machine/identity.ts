import { randomBytes } from 'node:crypto';
import type { CommandDefaults } from '@offshoot/contracts';
import type { Identity } from '@offshoot/guest-client';

/** All that makes a new clone differ from its siblings. */
export function newIdentity(sandboxId: string, { user, cwd, env }: CommandDefaults): Identity {
  return {
    sandboxId,
    hostname: sandboxId,
    machineId: randomBytes(16).toString('hex'),
    entropyHex: randomBytes(32).toString('hex'),
    env: { ...env, OFFSHOOT_SANDBOX_ID: sandboxId },
    user,
    cwd,
  };
}
