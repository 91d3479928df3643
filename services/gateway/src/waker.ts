import { hasCode, type Sandbox } from '@offshoot/contracts';
import { InFlight } from '@offshoot/service';
import type { Guard } from './access/guard';
import type { Dispatcher } from './dispatcher';

/** Or a short timeout would pause it again under the request that woke it. */
const MIN_AWAKE_MS = 300_000;

/** Gives the running sandbox, or nothing if somebody else changed it first. */
export type Wake = (sandbox: Sandbox) => Promise<Sandbox | undefined>;

export const wakesOnDemand = ({ state, parked, autoResume, diskOnly }: Sandbox) =>
  state === 'paused' && (parked || (autoResume && !diskOnly));

/** Resumes a sandbox that is parked or has `autoResume`, within its project's quota. Requests share one resume. */
export function wakerOf(guard: Guard, dispatcher: () => Dispatcher): Wake {
  const waking = new InFlight<Sandbox | undefined>();

  const resume: Wake = async ({ id, project, parked, timeoutMs }) => {
    const request = parked
      ? { id }
      : { id, timeoutMs: timeoutMs && Math.max(timeoutMs, MIN_AWAKE_MS) };
    try {
      return await dispatcher().call(guard.platformIn(project), 'sandbox.resume', request);
    } catch (error) {
      if (!hasCode(error, 'wrong_state')) throw error;
      return undefined;
    }
  };

  return (sandbox) => waking.share(sandbox.id, () => resume(sandbox));
}
