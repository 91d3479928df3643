import { setTimeout as sleep } from 'node:timers/promises';
import { S3ServiceException } from '@aws-sdk/client-s3';
import type { Journal } from '../journal';
import type { Harms } from '../model/harms';
import { PATIENCE_MS } from '../workload/api';
import { FAULTS, type FaultKind, type Scene } from './kinds';
import type { Planned } from './plan';

const MAX_AT_ONCE = 3;
const VICTIM_POLL_MS = 1000;

type Stage = Pick<Scene, 'cluster' | 'api' | 'families' | 'guests'>;

/** Injects faults in the plan's order, several at once, and returns when all are healed. */
export async function inject(plan: Planned[], stage: Stage, harms: Harms, journal: Journal) {
  const active = new Map<Promise<void>, string[]>();

  async function tryOnce({ name, slot, random }: Planned, kind: FaultKind) {
    const ends: (() => void)[] = [];
    const harm: Scene['harm'] = (effect) => void ends.push(harms.begin(name, effect));
    try {
      return await kind.run({ ...stage, random, harm, node: stage.cluster.node(slot) });
    } catch (error) {
      // The object was collected first, or MinIO has not yet got over an earlier fault.
      if (error instanceof S3ServiceException) return undefined;
      throw error;
    } finally {
      for (const end of ends) end();
    }
  }

  async function perform(planned: Planned, kind: FaultKind, label: string) {
    for (const deadline = Date.now() + PATIENCE_MS; Date.now() < deadline;) {
      const victim = await tryOnce(planned, kind);
      if (victim !== undefined) {
        journal.count('faults', planned.name);
        return journal.say(`${label}: ${victim}`);
      }
      await sleep(VICTIM_POLL_MS);
    }
    throw new Error(`${label} found no victim`);
  }

  for (const [index, planned] of plan.entries()) {
    const kind = FAULTS[planned.name] as FaultKind;
    const holds = kind.holds.map((held) =>
      ['node', 'link', 'disk'].includes(held) ? `${held} ${planned.slot}` : held,
    );
    const isBlocked = () =>
      active.size >= MAX_AT_ONCE ||
      [...active.values()].flat().some((held) => holds.includes(held));
    await sleep(planned.gapMs);
    while (isBlocked()) await Promise.race(active.keys());
    const label = `fault ${index + 1} of ${plan.length}, ${planned.name}`;
    journal.note(`${label}: begins (${stage.cluster.node(planned.slot).id}, if a node)`);
    const done = perform(planned, kind, label)
      .catch((error: unknown) => journal.fail(error, label))
      .finally(() => active.delete(done));
    active.set(done, holds);
  }
  await Promise.all(active.keys());
}
