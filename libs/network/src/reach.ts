import { matchesHost, parseCidr, type NetworkPolicy, type Range } from '@offshoot/contracts';
import { NEVER, PRIVATE, rangesOf } from './addresses';

/** What a node's operator has decided, for all its guests. */
export interface Bounds {
  /** Private ranges that count as the internet. */
  opened: Range[];
  /** These include the host and the control plane. */
  closed: Range[];
}

const ADDRESSES = 2 ** 32;
const holds = (ranges: Range[], address: number) =>
  ranges.some(({ first, last }) => first <= address && address <= last);

/** Where one guest may go. The rule set, the resolver and the proxy all follow it. */
export class Reach {
  /** The narrowest comes first, and of two alike, the denial. */
  private readonly entries: (Range & { allows: boolean })[];
  private readonly names: string[];

  constructor(
    readonly policy: NetworkPolicy,
    private readonly bounds: Bounds,
  ) {
    this.entries = [
      ...rangesOf(policy.deny).map((range) => ({ ...range, allows: false })),
      ...rangesOf(policy.allow).map((range) => ({ ...range, allows: true })),
    ].sort((a, b) => a.last - a.first - (b.last - b.first));
    this.names = policy.allow.filter((each) => !parseCidr(each));
  }

  listsName(host: string): boolean {
    return matchesHost(this.names, host);
  }

  /** With `host`, the guest has asked for the address by that name. */
  allows(address: string, host?: string): boolean {
    const number = parseCidr(address)?.first;
    return number !== undefined && this.decide(number, host !== undefined && this.listsName(host));
  }

  /** All the addresses that are allowed with no name, in order. */
  ranges(): Range[] {
    const ranges: Range[] = [];
    for (const piece of this.pieces().filter(({ first }) => this.decide(first, false))) {
      const before = ranges.at(-1);
      if (before?.last === piece.first - 1) before.last = piece.last;
      else ranges.push(piece);
    }
    return ranges;
  }

  /** An entry of `allow` of which the node lets no guest reach any part. */
  futileEntry(): string | undefined {
    const open = this.pieces().filter(({ first }) => !this.isOutOfBounds(first));
    return this.policy.allow.find((text) => {
      const range = parseCidr(text);
      return range && !open.some(({ first }) => holds([range], first));
    });
  }

  private decide(address: number, isListed: boolean): boolean {
    const { mode } = this.policy;
    if (mode === 'off' || this.isOutOfBounds(address)) return false;
    const entry = this.entries.find((each) => holds([each], address));
    return entry?.allows ?? (isListed || mode === 'internet');
  }

  private isOutOfBounds(address: number): boolean {
    const { opened, closed } = this.bounds;
    if (holds(NEVER, address) || holds(closed, address)) return true;
    return holds(PRIVATE, address) && !holds(opened, address);
  }

  /** All addresses, cut wherever a decision may change. */
  private pieces(): Range[] {
    const all = [this.entries, NEVER, PRIVATE, this.bounds.opened, this.bounds.closed].flat();
    const cuts = [...new Set([0, ...all.flatMap(({ first, last }) => [first, last + 1])])]
      .filter((cut) => cut < ADDRESSES)
      .sort((a, b) => a - b);
    return cuts.map((first, at) => ({ first, last: (cuts[at + 1] ?? ADDRESSES) - 1 }));
  }
}
