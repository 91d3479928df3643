import { getHeapSpaceStatistics } from 'node:v8';
import { durations, gauge, total } from './metrics';
import { activeRequests } from './tracing';

const TICK_MS = 100;

/** Measures this process. In Prometheus the first three get the names that its own clients use. */
export function measureProcess(): void {
  total('process.cpu.seconds', 'User and system CPU time', () => {
    const { user, system } = process.cpuUsage();
    return (user + system) / 1e6;
  });
  gauge('process.resident_memory.bytes', 'Resident memory', () => process.memoryUsage.rss());
  gauge('process.start_time.seconds', 'Unix time of the start', () => performance.timeOrigin / 1e3);
  gauge('nodejs.heap.used.bytes', 'JavaScript heap in use', () => process.memoryUsage().heapUsed);
  gauge(
    'nodejs.heap.young.bytes',
    'Resident part of the young generation',
    () =>
      getHeapSpaceStatistics().find(({ space_name }) => space_name === 'new_space')
        ?.physical_space_size ?? 0,
  );
  gauge('offshoot.requests.active', 'Traced requests in progress', activeRequests);

  // Node's own monitor has to be reset by its reader, and there may be several readers.
  const delay = durations('nodejs.event_loop.delay.seconds', 'How late a timer fired');
  let lastMs = performance.now();
  setInterval(() => {
    const nowMs = performance.now();
    delay.record(Math.max(0, nowMs - lastMs - TICK_MS));
    lastMs = nowMs;
  }, TICK_MS).unref();
}
