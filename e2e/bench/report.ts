import { writeFileSync } from 'node:fs';
import { availableParallelism, cpus } from 'node:os';
import { resolve } from 'node:path';
import type { NodeStatus } from '@offshoot/contracts';
import { chartOf, type Bar } from './chart';
import { networking } from './isolate';
import { isEmulatedHost, p99, type Row } from './measure';

export interface Target {
  name: string;
  atMost: number;
  /** What it should take on hardware KVM. */
  markMs?: number;
}

const processor = cpus()[0]?.model ?? 'an unknown processor';
const HOST = isEmulatedHost ? 'an emulated host' : 'hardware';

/** Prints each row as it comes, and keeps the files that were asked for up to date. */
export class Report {
  private readonly results: object[] = [];
  private readonly bars: Bar[] = [];
  private node: NodeStatus | undefined;

  constructor(private readonly files: { json?: string; chart?: string }) {
    this.save();
  }

  describe(node: NodeStatus): void {
    if (this.node) return;
    this.node = node;
    console.log(
      `${this.mode}; ${availableParallelism()} CPUs, ${processor}; networking ${networking.OFFSHOOT_NETWORK}`,
    );
  }

  add({ name, atMost, markMs }: Target, row: Row): void {
    const { value, baseline, unit, samples, notes, bars = [] } = row;
    const ratio = value / baseline;
    const verdict = `${ratio <= atMost ? 'within' : 'ABOVE'} ${atMost}`;
    const shown = (amount: number) => `${amount.toFixed(1)} ${unit}`;
    console.log(
      `\n${name}: ${shown(value)} / ${shown(baseline)} = ${ratio.toFixed(3)}, ${verdict}`,
    );
    if (samples) {
      const [ours, theirs] = samples.map((each) => shown(p99(each)));
      console.log(`  medians of ${samples[0].length}; p99 ${ours} / ${theirs}`);
    }
    if (markMs !== undefined && this.node?.vmm.accelerator === 'kvm') {
      const met = value < markMs ? 'under' : 'NOT under';
      console.log(`  ${shown(value)} is ${met} the mark of ${markMs} ms, with KVM on ${HOST}`);
    }
    for (const note of notes) console.log(`  ${note}`);
    this.results.push({ name, value, baseline, unit, ratio });
    this.bars.push(...bars);
    this.save();
  }

  private get mode(): string {
    if (!this.node) return '';
    const { name, version, accelerator } = this.node.vmm;
    const on = accelerator === 'kvm' ? `on KVM, on ${HOST},` : 'under emulation (TCG)';
    return `${name} ${version} ${on} with ${this.node.frontEnd}`;
  }

  private save(): void {
    // npm runs scripts in the checkout, and a path is relative to where the user is.
    const write = (path: string | undefined, text: string) =>
      path && writeFileSync(resolve(process.env.INIT_CWD ?? '', path), text);
    write(this.files.json, `${JSON.stringify(this.results, null, 2)}\n`);
    write(this.files.chart, chartOf(this.bars, this.mode));
  }
}
