export { createLogger, LOG_LEVELS, type Logger } from './logger';
export { counter, gauge } from './metrics';
export { annotate, currentTraceparent, detached, inSpan, SpanKind, startTracing } from './tracing';
