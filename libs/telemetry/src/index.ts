export { createLogger, LOG_LEVELS, type Logger } from './logger';
export { currentTraceparent, detached, inSpan, SpanKind, startTracing } from './tracing';
