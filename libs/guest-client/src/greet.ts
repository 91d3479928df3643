import type { GuestClient } from './client';
import type { Params, Reply } from './operations';

const MAX_LAG_MS = 1000;
const MAX_CORRECTIONS = 2;

/**
 * Says `hello`. A guest whose pages come from afar reads the time in it late, and would stay behind
 * by that much. So one that was slow to answer is told the time again.
 */
export async function greet(
  client: Pick<GuestClient, 'call'>,
  params: Params<'hello'>,
  timeoutScale = 1,
): Promise<Reply<'hello'>> {
  for (let corrections = 0; ; corrections++) {
    const sentMs = performance.now();
    const reply = await client.call('hello', corrections === 0 ? params : {});
    const isPrompt = performance.now() - sentMs <= MAX_LAG_MS * timeoutScale;
    if (isPrompt || corrections === MAX_CORRECTIONS) return reply;
  }
}
