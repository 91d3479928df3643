import { createLogger } from '@offshoot/telemetry';
import { afterEach, beforeEach, expect, test, vi } from 'vitest';
import { Attendance } from './attendance';
import { IdleWatch, type Watched } from './idle-watch';
import type { Reading } from './probe';

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

function fakeGuest(
  sandboxId: string,
  idleMs: number | null,
  doing: (atMs: number) => Partial<Reading> = () => ({}),
): Watched {
  const still = { cpuMs: 0, busyCpuShare: 0.01, writtenBytes: 0, processes: 0, connected: false };
  const probe = async () => {
    const atMs = performance.now();
    return { ...still, atMs, goesOn: () => false, ...doing(atMs) };
  };
  return { sandboxId, epoch: 1, idleMs, attendance: new Attendance(), probe };
}

/** Gives the ids in the order of their parking. */
async function watch(
  guests: Watched[],
  forMs: number,
  isShort: (parked: string[]) => boolean = () => false,
) {
  const parked: string[] = [];
  const watching = new IdleWatch({
    guests: () => guests.filter(({ sandboxId }) => !parked.includes(sandboxId)),
    isMemoryShort: () => isShort(parked),
    park: async ({ sandboxId }) => parked.push(sandboxId),
    log: createLogger('test', 'fatal'),
  });
  for (let ms = 0; ms < forMs; ms += 250) {
    watching.round();
    await vi.advanceTimersByTimeAsync(250);
  }
  return parked;
}

test('only a guest that does next to nothing is parked, and no sooner than its policy says', async () => {
  const guests = [
    fakeGuest('housekeeping', 4000, (ms) => ({
      cpuMs: ms / 500,
      writtenBytes: ms / 200,
      goesOn: () => true,
    })),
    fakeGuest('no policy', null),
    fakeGuest('patient', 60_000),
    fakeGuest('computing', 4000, (ms) => ({ cpuMs: ms / 50 })),
    fakeGuest('writing', 4000, (ms) => ({ writtenBytes: ms / 50 })),
    fakeGuest('forking', 4000, (ms) => ({ processes: Math.floor(ms / 3000) })),
    fakeGuest('connected', 4000, () => ({ connected: true })),
    { ...fakeGuest('hung', 4000), probe: () => new Promise<never>(() => {}) },
  ];
  expect(await watch(guests, 4000)).toEqual([]);
  expect(await watch(guests, 30_000)).toEqual(['housekeeping']);
});

test('a request keeps it awake, and a poll only if its command goes on by itself', async () => {
  const guests = ['request', 'sleeper', 'reader'].map((id) =>
    fakeGuest(id, 1000, () => ({ goesOn: () => id === 'sleeper' })),
  );
  const poll = { key: '', commandId: 'c', waitMs: 60_000 };
  const ends = guests.map(({ attendance }, at) => attendance.begin(at === 0 ? undefined : poll));
  expect(await watch(guests, 10_000)).toEqual(['reader']);
  guests[0]!.attendance.isOffered = true;
  for (const end of ends) end();
  expect(guests[0]!.attendance.isOffered).toBe(false);
  expect(await watch(guests, 10_000)).toHaveLength(3);
});

test('a shortage of memory parks idle guests until it is over, and no busy one', async () => {
  const guests = [
    fakeGuest('busy', null, (cpuMs) => ({ cpuMs })),
    ...['a', 'b', 'c'].map((id) => fakeGuest(id, null)),
  ];
  expect(await watch(guests, 10_000, (parked) => parked.length < 2)).toEqual(['a', 'b']);
});
