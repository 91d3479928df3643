export { createLogger, LOG_LEVELS, type Logger } from './logger';
export { counter, durations, gauge, total } from './metrics';
export { recentSpans } from './recent-spans';
export { telemetrySettings } from './settings';
export { startTelemetry, type Telemetry } from './start';
export {
  annotate,
  callAnswered,
  countRequest,
  currentTraceId,
  currentTraceparent,
  detached,
  inSpan,
  SpanKind,
  untraced,
} from './tracing';
