import { pino, stdSerializers, stdTimeFunctions, type Logger } from 'pino';
import { currentTraceId } from './tracing';

export type { Logger };
export const LOG_LEVELS = ['debug', 'info', 'warn', 'error', 'fatal'] as const;

/** JSON lines on stdout. A line written inside a span carries its trace's id. */
export function createLogger(service: string, level: (typeof LOG_LEVELS)[number]): Logger {
  return pino({
    level,
    base: { service, pid: process.pid },
    timestamp: stdTimeFunctions.isoTime,
    formatters: { level: (label) => ({ level: label }) },
    serializers: { err: stdSerializers.err },
    mixin: () => ({ traceId: currentTraceId() }),
  });
}
