import { expect, onTestFinished, test } from 'vitest';
import { createLogger } from '@offshoot/telemetry';
import { startHttpServer } from './http-server';
import { observe, observeSettings } from './observe';
import { commonSettings } from './settings';

test.each([
  [true, 401, 'only when OFFSHOOT_METRICS_TOKEN is set'],
  [false, 200, 'target_info'],
])('with no token, a port that is public: %s answers %s', async (isPublic, status, words) => {
  const settings = commonSettings.and(observeSettings).parse({ OFFSHOOT_NATS_URL: 'unused' });
  const log = createLogger('test', 'fatal');
  const http = await startHttpServer(settings, log);
  onTestFinished(() => http.server.close().closeAllConnections());
  await observe({ name: 'test', settings, log, http, isPublic });
  http.open(() => true);
  const response = await fetch(`${http.url}/metrics`);
  expect([response.status, await response.text()]).toEqual([
    status,
    expect.stringContaining(words),
  ]);
});
