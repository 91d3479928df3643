import { annotate, counter, gauge } from '@offshoot/telemetry';

/** What was ready for a start: a running guest, a built machine, an empty VMM, or nothing. */
export type Stage = 'warm' | 'built' | 'empty' | 'none';

const takes = counter('offshoot.node.pool.takes', 'Guests started, by what was ready for them');

export function noteTaken(stage: Stage): void {
  takes.add(1, { stage });
  annotate({ 'offshoot.pool.hit': stage !== 'none', 'offshoot.pool.stage': stage });
}

export function measurePool(racks: Record<Exclude<Stage, 'none'>, { size: number }>): void {
  gauge('offshoot.node.pool.ready', 'What waits for a start, by stage', () =>
    Object.entries(racks).map(([stage, { size }]) => [size, { stage }]),
  );
}
