import type { ExecResult, OperationName } from '@offshoot/contracts';
import { fingerprintOf } from '@offshoot/service';
import type { Principal } from './access/principal';

const STORED_OUTPUT_LENGTH = 32 * 1024;

const CONFIDENTIAL: OperationName[] = ['key.create', 'artifact.create', 'secret.set'];

/** What a repeat of an exec gets. The whole output stays in the guest, and not in Redis for a day. */
function shortenExec(result: unknown): ExecResult {
  const { stdout, stderr, truncated, ...rest } = result as ExecResult;
  const head = (text: string) => text.slice(0, STORED_OUTPUT_LENGTH).replace(/\p{Surrogate}$/u, '');
  const cut = Math.max(stdout.length, stderr.length) > STORED_OUTPUT_LENGTH;
  return { ...rest, stdout: head(stdout), stderr: head(stderr), truncated: truncated || cut };
}

const TO_STORE: Partial<Record<OperationName, (result: unknown) => unknown>> = {
  'sandbox.exec': shortenExec,
  // A repeat finds the same commands in the guests.
  'group.exec': () => undefined,
};

/** A repeat of a call that gives a key or a link runs again, and works the same thing out. */
const withoutSecret = (result: unknown) =>
  'secret' in (result as object) || 'url' in (result as object) ? undefined : result;

/** How a repeat of a request is recognised, and what is stored for it. */
export function repeatOf(name: OperationName, request: object, { secret }: Principal) {
  // Neither such a request nor its result may be stored, or be guessed from what is.
  return CONFIDENTIAL.includes(name)
    ? { fingerprint: fingerprintOf(name, [secret, request]), toStore: withoutSecret }
    : { fingerprint: fingerprintOf(name, request), toStore: TO_STORE[name] };
}
