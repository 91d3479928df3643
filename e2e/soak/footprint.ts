import { readdirSync } from 'node:fs';
import { MIB, randomId } from '@offshoot/contracts';
import { median } from '../bench/measure';
import { mibOf } from '../bench/memory/gauge';

/** A heap swings by this much between collections. */
const SLACK = { share: 0.1, mib: 16 };
/** Connections and pooled threads come and go. */
const SPARE_DESCRIPTORS = 32;

/** The gateway serves its metrics only to this. */
export const METRICS_TOKEN = randomId();

const descriptorsOf = (pid: number) => readdirSync(`/proc/${pid}/fd`).length;

/** V8 doubles and halves this as the pace of allocation changes, up to 32 MiB, and nothing stays in it. */
async function youngMibOf(url: string): Promise<number> {
  const headers = { authorization: `Bearer ${METRICS_TOKEN}` };
  const text = await (await fetch(`${url}/metrics`, { headers })).text();
  const bytes = /^nodejs_heap_young_bytes\S* (\d+)/m.exec(text)?.[1];
  if (bytes === undefined) throw new Error(`${url} does not report its young generation`);
  return Number(bytes) / MIB;
}

/** Follows one process through the run. A service has a `url`. */
export class Footprint {
  private readonly samplesMib: number[] = [];
  private readonly descriptors: number;

  constructor(
    readonly name: string,
    private readonly pid: number,
    private readonly url?: string,
  ) {
    this.descriptors = descriptorsOf(pid);
  }

  /** Throws if the process has ended. */
  async sample(): Promise<void> {
    const youngMib = this.url === undefined ? 0 : await youngMibOf(this.url);
    this.samplesMib.push(mibOf(`/proc/${this.pid}/status`, ['RssAnon']) - youngMib);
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
