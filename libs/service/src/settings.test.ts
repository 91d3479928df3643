import { expect, test } from 'vitest';
import { commonSettings, parseSettings, secret } from './settings';

test('settings from a file saved on Windows read like clean ones', () => {
  const env = {
    OFFSHOOT_NATS_URL: 'nats://a\r',
    OFFSHOOT_PORT: ' 80\r',
    OFFSHOOT_LOG_LEVEL: 'DEBUG',
    OFFSHOOT_HOST: '',
  };
  expect(parseSettings(commonSettings, env)).toMatchObject({
    settings: {
      OFFSHOOT_NATS_URL: 'nats://a',
      OFFSHOOT_PORT: 80,
      OFFSHOOT_LOG_LEVEL: 'debug',
      OFFSHOOT_HOST: '127.0.0.1',
    },
  });
});

test('each bad setting is named, and no value is shown', () => {
  const { problem }: any = parseSettings(commonSettings.extend({ KEY: secret }), {
    OFFSHOOT_PORT: '8o',
    KEY: 'hunter2',
  });
  expect(problem).toMatch(
    /^OFFSHOOT_NATS_URL is not set; OFFSHOOT_PORT: must be a whole number; KEY: /,
  );
  expect(problem).not.toContain('hunter2');
});
