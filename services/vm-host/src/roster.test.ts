import { expect, test, vi } from 'vitest';
import { createLogger } from '@offshoot/telemetry';
import { waitFor } from '@offshoot/testing';
import { Roster } from './roster';

function setUp(epoch: number, ping: () => Promise<unknown> = async () => ({})) {
  const onLost = vi.fn();
  const roster = new Roster(createLogger('test', 'fatal'), onLost);
  const fakeMachine: any = {
    host: { timeoutScale: 1 },
    vm: { exited: new Promise(() => undefined) },
    guest: { call: ping },
    kill: vi.fn(),
    destroy: vi.fn(async () => {}),
  };
  const tenant = { sandboxId: 's', epoch, project: 'p', machine: fakeMachine };
  roster.add(tenant);
  return { roster, tenant, onLost };
}

test('an epoch that has ended, or that a later one replaced, never starts', async () => {
  const { roster, tenant } = setUp(2);
  const check = (epoch: number) => () => roster.checkFresh({ sandboxId: 's', epoch });
  expect(check(1)).toThrow('stale');
  expect(() => roster.require({ sandboxId: 's', epoch: 1 })).toThrow('no longer runs');
  await roster.end(tenant, 'done');
  expect(check(2)).toThrow('stale');
  expect(check(3)).not.toThrow();
  roster.fence({ sandboxId: 's', epoch: 3 }, { state: 'gone', cause: 'asked about', at: null });
  expect(check(3)).toThrow('stale');
});

test('a guest that stops answering is ended and reported', async () => {
  vi.useFakeTimers({ toFake: ['setInterval'] });
  const { roster, tenant, onLost } = setUp(1, () => Promise.reject({ code: 'unresponsive' }));
  vi.advanceTimersByTime(60_000);
  vi.useRealTimers();
  await waitFor(() => expect(onLost).toHaveBeenCalledWith('s'));
  expect(roster.ending(tenant)).toMatchObject({
    state: 'gone',
    cause: 'the guest did not answer for 120 s',
  });
  expect(tenant.machine.destroy).toHaveBeenCalled();
});
