import { PrometheusSerializer } from '@opentelemetry/exporter-prometheus';
import { AggregationTemporality, InstrumentType, MetricReader } from '@opentelemetry/sdk-metrics';

const READ_GAUGES_MS = 2000;
const LABELS_OF_EVERY_SERIES = /^service\.(name|instance\.id)$/;

/** As a cumulative instrument, a gauge would repeat for ever a value that is no longer read. */
export const forgettingGauges =
  (others: (type: InstrumentType) => AggregationTemporality) => (type: InstrumentType) =>
    type === InstrumentType.OBSERVABLE_GAUGE ? AggregationTemporality.DELTA : others(type);

/** Gives the metrics as Prometheus's text, with no server of its own. */
export class ScrapeReader extends MetricReader {
  private readonly serializer = new PrometheusSerializer(
    undefined,
    false,
    LABELS_OF_EVERY_SERIES,
    false,
    true,
  );
  private scraping?: Promise<string>;

  constructor() {
    const aggregationTemporalitySelector = forgettingGauges(
      () => AggregationTemporality.CUMULATIVE,
    );
    super({ aggregationTemporalitySelector });
  }

  /** Scrapes that overlap share one reading, since a gauge may ask Redis. */
  scrape(): Promise<string> {
    return (this.scraping ??= this.collect({ timeoutMillis: READ_GAUGES_MS })
      .then(({ resourceMetrics }) => this.serializer.serialize(resourceMetrics))
      .finally(() => (this.scraping = undefined)));
  }

  protected override async onForceFlush(): Promise<void> {}
  protected override async onShutdown(): Promise<void> {}
}
