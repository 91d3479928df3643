import { OffshootError } from '@offshoot/contracts';
import { createLogger } from '@offshoot/telemetry';
import { expect, onTestFinished, test, vi } from 'vitest';
import { unwatched } from './progress';
import { Retention } from './retention';

const GRACE_MS = 40_000;

test('what work keeps is retained each quarter of the grace, through a failure, until it ends', async () => {
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'performance'] });
  const call = vi.fn(async () => ({ graceMs: GRACE_MS }));
  const retention = new Retention({ call }, createLogger('test', 'fatal'));
  onTestFinished(() => (retention.stop(), void vi.useRealTimers()));
  const retained = () => call.mock.calls.map(([, { digests }]) => digests);

  await retention.during(unwatched, async ({ keep }) => {
    await keep([{ digest: 'a' }]);
    await keep([{ digest: 'a' }, { digest: 'b' }]);
    expect(retained()).toEqual([['a'], ['b']]);
    call.mockClear().mockRejectedValueOnce(new OffshootError('unavailable', 'away'));
    await vi.advanceTimersByTimeAsync(GRACE_MS / 2 + 1000);
    expect(retained()).toEqual(Array(3).fill(['a', 'b']));
  });
  call.mockClear();
  await vi.advanceTimersByTimeAsync(GRACE_MS);
  expect(call).not.toHaveBeenCalled();
});
