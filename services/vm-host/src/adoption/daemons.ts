import { Blockd, clearNode, type BlockdOptions } from '@offshoot/block-client';
import { Warden } from '@offshoot/vmm';
import type { Context } from '../open-host';

const BLOCKD_SILENCE_MS = 60_000;

/** The two processes that outlive a crash of this one. */
export interface Daemons {
  blockd: Blockd;
  warden: Warden;
  /** Why the guests of an earlier process could not be kept. They have been ended. */
  obstacle?: string;
  /** Ends both, and any VMM that is left. */
  stop(): Promise<void>;
}

/** Takes over the node's blockd and warden if guests depend on them. Otherwise it starts afresh. */
export async function openDaemons(
  { settings, log }: Context,
  { hasGuests, ...given }: BlockdOptions & { hasGuests: boolean },
): Promise<Daemons> {
  const { binary, runDir } = given;
  const { OFFSHOOT_TIMEOUT_SCALE: timeoutScale, OFFSHOOT_ADOPTION_MS: lingerMs } = settings;
  const options = {
    ...given,
    lingerMs,
    silenceMs: BLOCKD_SILENCE_MS * timeoutScale,
    onLog: (line: string) => log.warn({ from: 'blockd' }, line),
  };
  let obstacle: string | undefined;
  const inherited = hasGuests
    ? await Blockd.adopt(options).catch((error: Error) => void (obstacle = error.message))
    : undefined;
  if (!inherited) await clearNode(binary, runDir);
  const blockd = inherited ?? (await Blockd.startLingering(options));
  const warden = await Warden.open({ binary, runDir, lingerMs, timeoutScale });
  return {
    blockd,
    warden,
    obstacle,
    async stop() {
      await blockd.stop();
      await clearNode(binary, runDir);
      await warden.stop();
    },
  };
}
