import { readdirSync } from 'node:fs';
import { median } from '../bench/measure';
import { mibOf } from '../bench/memory/gauge';

/** A heap swings by this much between collections. */
const SLACK = { share: 0.1, mib: 16 };
/** Connections and pooled threads come and go. */
const SPARE_DESCRIPTORS = 32;

const descriptorsOf = (pid: number) => readdirSync(`/proc/${pid}/fd`).length;

/** Follows one process through the run. */
export class Footprint {
  private readonly samplesMib: number[] = [];
  private readonly descriptors: number;

  constructor(
    readonly name: string,
    private readonly pid: number,
  ) {
    this.descriptors = descriptorsOf(pid);
  }

  /** Throws if the process has ended. */
  sample(): void {
    this.samplesMib.push(mibOf(`/proc/${this.pid}/status`, ['RssAnon']));
  }

  /** The first quarter fills caches and heaps, so the last is compared with the second. */
  judge(): { line: string; isFlat: boolean } {
    const { samplesMib } = this;
    const size = Math.ceil(samplesMib.length / 4);
    const quarters = [0, 1, 2, 3].map((n) => median(samplesMib.slice(n * size, (n + 1) * size)));
    const [, second = 0, , last = 0] = quarters;
    const descriptors = descriptorsOf(this.pid);
    const mib = quarters.map((each) => each.toFixed(0)).join(', ');
    return {
      line: `${this.name}: ${mib} MiB by quarter; ${this.descriptors} descriptors before, ${descriptors} after`,
      isFlat:
        last <= second * (1 + SLACK.share) + SLACK.mib &&
        descriptors <= this.descriptors + SPARE_DESCRIPTORS,
    };
  }
}
