import { OffshootError, type ExecResult } from '@offshoot/contracts';
import type { CallOptions, Client, CommandRef } from './types';

/** Makes the step of a started command that has ended, and tells of it as an exec's result does. */
export async function stepAfter(
  client: Pick<Client, 'call'>,
  command: CommandRef,
  options?: CallOptions,
): Promise<Pick<ExecResult, 'step' | 'stepFailure'>> {
  try {
    const { number: step, cause } = await client.call('history.record', command, options);
    return cause === null ? { step } : { step, stepFailure: cause };
  } catch (error) {
    // The command's own result stands.
    if (error instanceof OffshootError) return { stepFailure: error.message };
    throw error;
  }
}
