import {
  metrics,
  type Attributes,
  type Counter,
  type Histogram,
  type Observable,
} from '@opentelemetry/api';

/** From a call between services to the build of an image. */
const BOUNDS_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300];

/** Looked up late, since a meter from before the provider was set would record nothing. */
const meter = () => metrics.getMeter('offshoot');

/** A total that only grows. It may be declared at a module's top. */
export function counter(name: string, description: string) {
  let made: Counter | undefined;
  return {
    add(amount = 1, attributes?: Attributes): void {
      (made ??= meter().createCounter(name, { description })).add(amount, attributes);
    },
  };
}

/** A histogram of durations, whose name ends in `.seconds`. It may be declared at a module's top. */
export function durations(name: string, description: string) {
  const options = { description, advice: { explicitBucketBoundaries: BOUNDS_SECONDS } };
  let made: Histogram | undefined;
  return {
    record(elapsedMs: number, attributes?: Attributes): void {
      (made ??= meter().createHistogram(name, options)).record(elapsedMs / 1000, attributes);
    },
  };
}

/** One value, or one for each set of labels. */
export type Reading = number | Iterable<readonly [number, Attributes]>;

type Read = () => Reading | Promise<Reading>;

function observe(instrument: Observable, read: Read): void {
  instrument.addCallback(async (result) => {
    const reading = await read();
    if (typeof reading === 'number') result.observe(reading);
    else for (const [value, attributes] of reading) result.observe(value, attributes);
  });
}

/**
 * A value that is read whenever metrics are collected, and left out when `read` fails or is slow.
 * Declare it once the service has started.
 */
export const gauge = (name: string, description: string, read: Read): void =>
  observe(meter().createObservableGauge(name, { description }), read);

/** A counter that somebody else keeps. It is declared and read like a gauge. */
export const total = (name: string, description: string, read: Read): void =>
  observe(meter().createObservableCounter(name, { description }), read);
