import * as z from 'zod';

const endpoint = z
  .url({ protocol: /^https?$/, error: 'must be an http: or https: URL' })
  .optional();
const exporter = z.enum(['otlp', 'none']).optional();
const protocol = z.string().optional();
const milliseconds = z.coerce
  .number()
  .int()
  .min(100)
  .max(24 * 3600_000);

/** The standard settings that the SDK leaves to us. It reads the others, such as headers, itself. */
const standard = z.object({
  OTEL_SDK_DISABLED: z.stringbool().default(false),
  OTEL_TRACES_EXPORTER: exporter,
  OTEL_METRICS_EXPORTER: exporter,
  OTEL_EXPORTER_OTLP_ENDPOINT: endpoint,
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: endpoint,
  OTEL_EXPORTER_OTLP_METRICS_ENDPOINT: endpoint,
  OTEL_EXPORTER_OTLP_PROTOCOL: protocol,
  OTEL_EXPORTER_OTLP_TRACES_PROTOCOL: protocol,
  OTEL_EXPORTER_OTLP_METRICS_PROTOCOL: protocol,
  OTEL_BSP_SCHEDULE_DELAY: milliseconds.default(1000),
  OTEL_METRIC_EXPORT_INTERVAL: milliseconds.default(60_000),
  OTEL_METRIC_EXPORT_TIMEOUT: milliseconds.default(30_000),
});

export type TelemetrySettings = z.output<typeof standard>;

/** Whether a signal goes to a collector. */
export function isExported(settings: TelemetrySettings, signal: 'TRACES' | 'METRICS'): boolean {
  const choice = settings[`OTEL_${signal}_EXPORTER`];
  if (settings.OTEL_SDK_DISABLED || choice === 'none') return false;
  const own = settings[`OTEL_EXPORTER_OTLP_${signal}_ENDPOINT`];
  return (choice ?? own ?? settings.OTEL_EXPORTER_OTLP_ENDPOINT) !== undefined;
}

export const telemetrySettings = standard.superRefine((settings, context) => {
  const refused = new Set<string>();
  for (const signal of ['TRACES', 'METRICS'] as const) {
    const own = `OTEL_EXPORTER_OTLP_${signal}_PROTOCOL` as const;
    const name = settings[own] === undefined ? 'OTEL_EXPORTER_OTLP_PROTOCOL' : own;
    const isJson = (settings[name] ?? 'http/json') === 'http/json';
    if (isExported(settings, signal) && !isJson) refused.add(name);
  }
  const message = "must be http/json, which a collector's OTLP/HTTP port (4318) takes";
  for (const name of refused) context.addIssue({ code: 'custom', path: [name], message });
});
