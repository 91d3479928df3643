import { once } from 'node:events';
import { createServer, type Server } from 'node:http';
import { isIPv6, type AddressInfo } from 'node:net';
import { Bus } from '@offshoot/bus';
import { createLogger, startTracing, type Logger } from '@offshoot/telemetry';
import express, { type Express } from 'express';
import type { z } from 'zod';
import { commonSettings, parseSettings, type CommonSettings } from './settings';

/** Tells a supervisor that a restart will not help. */
const EXIT_UNUSABLE = 78;
const DRAIN_GRACE_MS = 10_000;

/** The settings or the machine rule this service out. */
export class UnusableError extends Error {}

export interface ServiceContext<Settings> {
  settings: Settings & CommonSettings;
  log: Logger;
  bus: Bus;
  /** Already serves /healthz and /readyz. */
  app: Express;
  server: Server;
  /** Where other services reach `server`. */
  url: string;
  /** How long requests in flight get when the service stops. */
  graceMs: number;
}

export interface Running {
  /** False while something that the service depends on is out of reach. */
  ready?(): boolean;
  /** Runs first on SIGTERM, while the service still answers on NATS. */
  drain?(): Promise<void>;
  /** Runs last, when it no longer does. */
  stop?(): Promise<void> | void;
}

async function listen(app: Express, settings: CommonSettings) {
  // An upload may take any time. Slow headers still time out.
  const server = createServer({ requestTimeout: 0, headersTimeout: 60_000, noDelay: true }, app);
  server.keepAliveTimeout = 65_000;
  await once(server.listen(settings.OFFSHOOT_PORT, settings.OFFSHOOT_HOST), 'listening');
  const { address, port } = server.address() as AddressInfo;
  const host = isIPv6(address) ? `[${address}]` : address;
  return { server, url: settings.OFFSHOOT_ADVERTISE_URL ?? `http://${host}:${port}` };
}

/** The life of a service process: settings, logs, traces, NATS, health, and draining on SIGTERM. */
export async function runService<Schema extends z.ZodObject>(
  name: string,
  schema: Schema,
  start: (context: ServiceContext<z.output<Schema>>) => Promise<Running>,
): Promise<never> {
  const parsed = parseSettings(commonSettings.and(schema), process.env);
  if ('problem' in parsed) {
    createLogger(name, 'fatal').fatal(`bad settings: ${parsed.problem}`);
    process.exit(EXIT_UNUSABLE);
  }
  const { settings } = parsed;
  const log = createLogger(name, settings.OFFSHOOT_LOG_LEVEL);
  const crash = (err: unknown) => {
    log.fatal({ err }, (err as Error).message);
    process.exit(err instanceof UnusableError ? EXIT_UNUSABLE : 1);
  };
  process.on('uncaughtException', crash).on('unhandledRejection', crash);

  let ready = () => false;
  const app = express().disable('x-powered-by').disable('etag');
  app.get('/healthz', (_request, response) => response.json({ healthy: true }));
  app.get('/readyz', (_request, response) => {
    response.status(ready() ? 200 : 503).json({ ready: ready() });
  });
  const { server, url } = await listen(app, settings);
  const stopTracing = await startTracing(name);
  const timeoutScale = settings.OFFSHOOT_TIMEOUT_SCALE;
  const bus = await Bus.connect({
    url: settings.OFFSHOOT_NATS_URL,
    user: settings.OFFSHOOT_NATS_USER,
    password: settings.OFFSHOOT_NATS_PASSWORD,
    name,
    timeoutScale,
    log,
  });
  void bus.nats.closed().then((error) => error && crash(error));

  const graceMs = DRAIN_GRACE_MS * timeoutScale;
  const running = await start({ settings, log, bus, app, server, url, graceMs });
  // Until here a signal ends the process at once, which loses nothing: no work has been taken.
  const signalled = new Promise((resolve) => process.on('SIGTERM', resolve).on('SIGINT', resolve));
  await bus.nats.flush();
  ready = () => bus.connected && (running.ready?.() ?? true);
  log.info({ url }, 'ready');
  // A supervisor that has died needs no news, and the service goes on without it.
  process.send?.({ ready: true, url }, undefined, {}, () => undefined);

  await signalled;
  ready = () => false;
  log.info('draining');
  let exitCode = 0;
  for (const step of [() => running.drain?.(), () => bus.drain(graceMs), () => running.stop?.()]) {
    try {
      await step();
    } catch (err) {
      log.fatal({ err }, (err as Error).message);
      exitCode = 1;
    }
  }
  await bus.close();
  await stopTracing().catch((err: unknown) => log.warn({ err }, 'the last spans were not sent'));
  log.info('stopped');
  process.exit(exitCode);
}
