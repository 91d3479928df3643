import { setFlagsFromString } from 'node:v8';
import type { Bus } from '@offshoot/bus';
import { createLogger, type Logger } from '@offshoot/telemetry';
import type { z } from 'zod';
import { connectBus } from './connect-bus';
import { startHttpServer, type HttpServer } from './http-server';
import { observe, observeSettings, type ObserveOptions } from './observe';
import { commonSettings, parseSettings, type CommonSettings } from './settings';

/** Tells a supervisor that a restart will not help. */
const EXIT_UNUSABLE = 78;
const DRAIN_GRACE_MS = 5000;
/** A request's path is long and flat, so V8 would interpret it for hundreds of requests. Start-up runs once, and is spared these. */
const EAGER_COMPILING = [
  '--always-sparkplug',
  '--no-lazy-feedback-allocation',
  '--no-flush-bytecode',
];

/** The settings or the machine rule this service out. */
export class UnusableError extends Error {}

export interface ServiceContext<Settings> extends Pick<HttpServer, 'app' | 'server' | 'url'> {
  settings: Settings & CommonSettings;
  log: Logger;
  bus: Bus;
}

export interface Running {
  /** False while something that the service depends on is out of reach. */
  ready?(): boolean;
  /** Runs first on SIGTERM, while the service still answers on NATS. */
  drain?(): Promise<void>;
  /** Runs while requests in flight get `graceMs` to end, for a service with a door of its own. */
  drainDoor?(graceMs: number): Promise<void>;
  /** Runs last, when it answers nothing. */
  stop?(): Promise<void> | void;
}

export interface ServiceOptions<Settings, Prepared> extends ObserveOptions {
  /** Runs before NATS is waited for, for what cannot wait. `start` gets its result. */
  prepare?: (context: Pick<ServiceContext<Settings>, 'settings' | 'log'>) => Promise<Prepared>;
}

/** The life of a service process: settings, logs, telemetry, NATS, health, and draining on SIGTERM. */
export async function runService<Schema extends z.ZodObject, Prepared = undefined>(
  name: string,
  schema: Schema,
  start: (context: ServiceContext<z.output<Schema>>, prepared: Prepared) => Promise<Running>,
  { prepare, isPublic }: ServiceOptions<z.output<Schema>, Prepared> = {},
): Promise<never> {
  const parsed = parseSettings(commonSettings.and(observeSettings).and(schema), process.env);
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

  const http = await startHttpServer(settings, log);
  const { app, server, url } = http;
  const observed = await observe({ name, settings, log, http, isPublic });
  const prepared = (await prepare?.({ settings, log })) as Prepared;
  const bus = await connectBus(name, settings, log);
  void bus.nats.closed().then((error) => error && crash(error));
  observed.answerOn(bus);

  const graceMs = DRAIN_GRACE_MS * settings.OFFSHOOT_TIMEOUT_SCALE;
  const running = await start({ settings, log, bus, app, server, url }, prepared);
  // Until here a signal ends the process at once, which loses nothing: no work has been taken.
  const signalled = new Promise((resolve) => process.on('SIGTERM', resolve).on('SIGINT', resolve));
  // If NATS has just gone, the subscriptions reach it when it is back.
  await bus.nats.flush().catch(() => undefined);
  for (const flag of EAGER_COMPILING) setFlagsFromString(flag);
  let draining = false;
  http.open(() => !draining && bus.connected && (running.ready?.() ?? true));
  log.info({ url }, 'ready');
  // A supervisor that has died needs no news, and the service goes on without it.
  process.send?.({ ready: true, url }, undefined, {}, () => undefined);

  await signalled;
  draining = true;
  log.info('draining');
  let exitCode = 0;
  const drainBoth = () =>
    Promise.all([bus.drain(graceMs), http.drain(graceMs), running.drainDoor?.(graceMs)]);
  for (const step of [() => running.drain?.(), drainBoth, () => running.stop?.()]) {
    try {
      await step();
    } catch (err) {
      log.fatal({ err }, (err as Error).message);
      exitCode = 1;
    }
  }
  await bus.close();
  await observed.stop();
  log.info('stopped');
  process.exit(exitCode);
}
