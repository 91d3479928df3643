import type { Bus } from '@offshoot/bus';
import { snapshotStoreCalls } from '@offshoot/contracts';
import type { Ledger } from './ledger';

/** Enters each project whose stored bytes have changed. A level holds until the next, through any outage. */
export async function sampleStorage(bus: Pick<Bus, 'call'>, ledger: Ledger): Promise<void> {
  const before = new Map((await ledger.document('levels'))?.bytes);
  const atMs = Date.now();
  const projects = await bus.call(snapshotStoreCalls.storage, {});
  const now = new Map(projects.map(({ project, bytes }) => [project, bytes]));
  const changed = [...new Set([...before.keys(), ...now.keys()])].filter(
    (project) => before.get(project) !== now.get(project),
  );
  if (changed.length === 0) return;
  // Until the entries are written, these levels are unknown, so that a crash leaves none stale.
  const unknown = changed.map((project): [string, number] => [project, -1]);
  await ledger.amend('levels', () => ({ version: 1, bytes: [...new Map([...now, ...unknown])] }));
  for (const project of changed) {
    await ledger.recordStorage(project, { atMs, bytes: now.get(project) ?? 0 });
  }
  await ledger.amend('levels', () => ({ version: 1, bytes: [...now] }));
}
