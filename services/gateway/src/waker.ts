import { hasCode, type Sandbox } from '@offshoot/contracts';
import type { Guard } from './access/guard';
import type { Dispatcher } from './dispatcher';

/** Or a short timeout would pause it again under the request that woke it. */
const MIN_AWAKE_MS = 300_000;

export const wakesOnDemand = ({ state, autoResume, diskOnly }: Sandbox) =>
  state === 'paused' && autoResume && !diskOnly;

/** Resumes a sandbox that has `autoResume`, within its project's quota. Requests share one resume. */
export function wakerOf(guard: Guard, dispatcher: () => Dispatcher) {
  const waking = new Map<string, Promise<void>>();

  async function resume({ id, project, timeoutMs }: Sandbox): Promise<void> {
    const request = { id, timeoutMs: timeoutMs && Math.max(timeoutMs, MIN_AWAKE_MS) };
    try {
      await dispatcher().call(guard.platformIn(project), 'sandbox.resume', request);
    } catch (error) {
      // Somebody else was quicker.
      if (!hasCode(error, 'wrong_state')) throw error;
    } finally {
      waking.delete(id);
    }
  }

  return (sandbox: Sandbox): Promise<void> => {
    const resuming = waking.get(sandbox.id) ?? resume(sandbox);
    waking.set(sandbox.id, resuming);
    return resuming;
  };
}
