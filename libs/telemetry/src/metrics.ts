import { metrics, type Attributes, type Counter } from '@opentelemetry/api';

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

/** A value that is read whenever metrics are collected. Declare it once the service has started. */
export function gauge(name: string, description: string, read: () => number): void {
  meter()
    .createObservableGauge(name, { description })
    .addCallback((result) => result.observe(read()));
}
