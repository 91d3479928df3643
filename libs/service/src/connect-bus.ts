import { Bus } from '@offshoot/bus';
import type { Logger } from '@offshoot/telemetry';
import type { CommonSettings } from './settings';

/** A service's connection to NATS, as its settings describe it. */
export const connectBus = (name: string, settings: CommonSettings, log: Logger): Promise<Bus> =>
  Bus.connect({
    url: settings.OFFSHOOT_NATS_URL,
    user: settings.OFFSHOOT_NATS_USER,
    password: settings.OFFSHOOT_NATS_PASSWORD,
    streamReplicas: settings.OFFSHOOT_NATS_REPLICAS,
    timeoutScale: settings.OFFSHOOT_TIMEOUT_SCALE,
    name,
    log,
  });
