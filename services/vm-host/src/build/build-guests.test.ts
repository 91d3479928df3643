import { BUILD_LEASE_MS } from '@offshoot/contracts';
import { GuestError } from '@offshoot/guest-client';
import { pino } from 'pino';
import { afterEach, expect, test, vi } from 'vitest';
import { ToolFailure } from '../guest/tool';
import { DiskErrors } from '../machine/disk-errors';
import { BuildGuests } from './build-guests';

function withFakeMachine(stats = {}) {
  const blockd: any = { stats: async () => ({ exports: [stats] }) };
  const machine: any = {
    host: { timeoutScale: 1 },
    diskErrors: new DiskErrors(blockd, ['disk'], () => undefined),
    destroy: vi.fn(async () => {}),
    explainExit: async () => 'the VMM was killed',
  };
  const guests = new BuildGuests(async () => machine, pino({ level: 'silent' }));
  return { machine, guests, open: (id = 'a') => guests.open(id, {} as any) };
}

afterEach(() => void vi.useRealTimers());

test('a guest lasts while it is renewed, and no longer', async () => {
  vi.useFakeTimers();
  const { machine, guests, open } = withFakeMachine();
  await open();
  for (let round = 0; round < 3; round++) {
    await vi.advanceTimersByTimeAsync(BUILD_LEASE_MS - 1);
    guests.renew('a');
  }
  expect(machine.destroy).not.toHaveBeenCalled();
  await vi.advanceTimersByTimeAsync(BUILD_LEASE_MS);
  expect(machine.destroy).toHaveBeenCalledOnce();
  await expect(guests.use('a', async () => {})).rejects.toMatchObject({ code: 'unavailable' });
});

test('a stopping node destroys its guests, even one that is booting, and takes no more', async () => {
  const { machine, guests, open } = withFakeMachine();
  await open('booted');
  const booting = expect(open('booting')).rejects.toMatchObject({ code: 'unavailable' });
  await Promise.all([guests.stop(), booting]);
  expect(machine.destroy).toHaveBeenCalledTimes(2);
  await expect(open('late')).rejects.toThrow('the node is stopping');
});

test.each([
  [new GuestError('not_found', 'no such user'), {}, 'build_failed'],
  [new ToolFailure('No space left on device'), {}, 'build_failed'],
  [new ToolFailure('I/O error'), { errors: 1 }, 'unavailable'],
  [new ToolFailure('I/O error'), { errors: 1, corruptReads: 1 }, 'corrupt'],
  [new ToolFailure('I/O error'), { errors: 1, failedWrites: 1 }, 'no_space'],
  [new GuestError('closed', 'gone'), {}, 'unavailable'],
  [new GuestError('unresponsive', 'silent'), {}, 'unavailable'],
])('%s, with the disk at %j, is %s', async (error, stats, code) => {
  const { guests, open } = withFakeMachine(stats);
  await open();
  await expect(guests.use('a', () => Promise.reject(error))).rejects.toMatchObject({ code });
  await guests.stop();
});
