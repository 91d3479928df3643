import { setTimeout as sleep } from 'node:timers/promises';
import { diag, DiagLogLevel, metrics } from '@opentelemetry/api';
import { setGlobalErrorHandler } from '@opentelemetry/core';
import { detectResources, envDetector, resourceFromAttributes } from '@opentelemetry/resources';
import { MeterProvider, PeriodicExportingMetricReader } from '@opentelemetry/sdk-metrics';
import { BatchSpanProcessor, NodeTracerProvider } from '@opentelemetry/sdk-trace-node';
import type { Logger } from './logger';
import { measureProcess } from './process-metrics';
import { forgettingGauges, ScrapeReader } from './scrape-reader';
import { isExported, type TelemetrySettings } from './settings';

const LAST_EXPORT_MS = 1000;
const WARN_EVERY_MS = 60_000;

export interface Identity {
  service: string;
  /** Tells this process from the service's other replicas. */
  instanceId: string;
  nodeId: string | null;
}

export interface Telemetry {
  /** The metrics, in Prometheus's text format. */
  scrape(): Promise<string>;
  /** Sends what is left, and gives up soon on a collector that does not take it. */
  stop(): Promise<void>;
}

async function spanProcessors(settings: TelemetrySettings) {
  if (!isExported(settings, 'TRACES')) return [];
  const { OTLPTraceExporter } = await import('@opentelemetry/exporter-trace-otlp-http');
  const scheduledDelayMillis = settings.OTEL_BSP_SCHEDULE_DELAY;
  return [new BatchSpanProcessor(new OTLPTraceExporter(), { scheduledDelayMillis })];
}

async function pushingReaders(settings: TelemetrySettings) {
  if (!isExported(settings, 'METRICS')) return [];
  const { OTLPMetricExporter } = await import('@opentelemetry/exporter-metrics-otlp-http');
  const exporter = new OTLPMetricExporter();
  exporter.selectAggregationTemporality = forgettingGauges(
    exporter.selectAggregationTemporality.bind(exporter),
  );
  const exportIntervalMillis = settings.OTEL_METRIC_EXPORT_INTERVAL;
  const exportTimeoutMillis = Math.min(settings.OTEL_METRIC_EXPORT_TIMEOUT, exportIntervalMillis);
  return [
    new PeriodicExportingMetricReader({ exporter, exportIntervalMillis, exportTimeoutMillis }),
  ];
}

/** Starts traces and metrics, once in a process. They go to a collector if the settings name one. */
export async function startTelemetry(
  { service, instanceId, nodeId }: Identity,
  settings: TelemetrySettings,
  log: Logger,
): Promise<Telemetry> {
  let warnedMs = -Infinity;
  const warn = (error: unknown) => {
    if (performance.now() - warnedMs < WARN_EVERY_MS) return;
    warnedMs = performance.now();
    log.warn({ cause: String(error) }, 'traces or metrics are being lost');
  };
  // The SDK reports a refusal in the first way, and a timeout or a bad setting in the second.
  setGlobalErrorHandler(warn);
  diag.setLogger({ error: warn, warn, info: warn, debug: warn, verbose: warn }, DiagLogLevel.ERROR);

  const resource = resourceFromAttributes({
    'service.name': service,
    'service.namespace': 'offshoot',
    'service.instance.id': instanceId,
    'process.pid': process.pid,
    ...(nodeId !== null && { 'offshoot.node.id': nodeId }),
  }).merge(detectResources({ detectors: [envDetector] }));
  const tracers = new NodeTracerProvider({
    resource,
    spanProcessors: await spanProcessors(settings),
  });
  tracers.register();
  const scraped = new ScrapeReader();
  const readers = [scraped, ...(await pushingReaders(settings))];
  const meters = new MeterProvider({ resource, readers });
  metrics.setGlobalMeterProvider(meters);
  measureProcess();

  return {
    scrape: () => scraped.scrape(),
    async stop() {
      const sent = Promise.all([tracers, meters].map((each) => each.shutdown().catch(warn)));
      const late = await Promise.race([sent, sleep(LAST_EXPORT_MS, true, { ref: false })]);
      if (late === true) log.warn('the last traces and metrics were not sent');
    },
  };
}
