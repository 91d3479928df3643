import {
  formatUsd,
  OffshootError,
  parseUsd,
  rateCard,
  type ParsedRequestOf,
  type RateCard,
} from '@offshoot/contracts';
import type { Documents } from './entries';
import type { Ledger } from './ledger';

/** They must all fit one message. */
const MAX_CARDS_BYTES = 512 * 1024;

/** It is written to the ledger, so that no later release can reprice the past. */
const FIRST_CARD = {
  from: new Date(0).toISOString(),
  vcpuHourUsd: '0.006',
  memoryGibHourUsd: '0.006',
  storageGibMonthUsd: '0.02',
  sizes: [],
  operationId: null,
};
const FIRST: Documents['rates'] = { version: 1, cards: [FIRST_CARD] };

const tidy = (text: string) => formatUsd(parseUsd(text));

/** The rate cards. A new one counts from when it is set, and none is ever changed. */
export class Rates {
  constructor(private readonly ledger: Ledger) {}

  async list(): Promise<RateCard[]> {
    return (await this.stored()).map((card) => rateCard.parse(card));
  }

  async set(change: ParsedRequestOf<'rate.set'>, operationId: string): Promise<RateCard> {
    const shapes = (change.sizes ?? []).map(({ vcpus, memoryMib }) => `${vcpus}x${memoryMib}`);
    const twice = shapes.find((shape, at) => shapes.indexOf(shape) < at);
    if (twice) throw new OffshootError('invalid_request', `sizes: ${twice} is listed twice`);
    await this.ledger.amend<'rates'>('rates', (found) => {
      const { cards } = found ?? FIRST;
      if (cards.some((card) => card.operationId === operationId)) return undefined;
      const last = cards.at(-1) ?? FIRST_CARD;
      const card = {
        from: new Date(Math.max(Date.now(), Date.parse(last.from))).toISOString(),
        vcpuHourUsd: tidy(change.vcpuHourUsd ?? last.vcpuHourUsd),
        memoryGibHourUsd: tidy(change.memoryGibHourUsd ?? last.memoryGibHourUsd),
        storageGibMonthUsd: tidy(change.storageGibMonthUsd ?? last.storageGibMonthUsd),
        sizes: (change.sizes ?? last.sizes).map((of) => ({ ...of, hourUsd: tidy(of.hourUsd) })),
        operationId,
      };
      if (JSON.stringify([...cards, card]).length > MAX_CARDS_BYTES) {
        throw new OffshootError(
          'too_large',
          `all rate cards hold at most ${MAX_CARDS_BYTES} bytes`,
        );
      }
      return { version: 1, cards: [...cards, card] };
    });
    return rateCard.parse((await this.stored()).find((card) => card.operationId === operationId));
  }

  private async stored() {
    const found = await this.ledger.document('rates');
    if (!found) await this.ledger.amend('rates', (raced) => (raced ? undefined : FIRST));
    return (found ?? FIRST).cards;
  }
}
