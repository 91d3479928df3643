import { expect, test, vi } from 'vitest';
import { createLogger } from '@offshoot/telemetry';
import { Reporter } from './reporter';

test('a heartbeat that is never answered holds up none of the next', async () => {
  const fakeBus = { call: vi.fn().mockResolvedValue({ leaseMs: 5000 }) };
  fakeBus.call.mockReturnValueOnce(new Promise(() => undefined));
  const fakeLease = { renewed: vi.fn() };
  const reporter = new Reporter(fakeBus, fakeLease, createLogger('test', 'fatal'));
  const beat: any = { status: { state: 'ready' } };
  await reporter.start(() => beat);
  expect(fakeLease.renewed).toHaveBeenCalled();
  await reporter.stop(beat);
});
