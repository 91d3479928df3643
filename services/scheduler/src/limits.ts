/** The scheduler's spans of time. */
export interface Limits {
  /** A node freezes its guests this long after its last answered heartbeat. */
  leaseMs: number;
  /** Added to the lease before its guests count as stopped: for clocks, and for the freeze itself. */
  marginMs: number;
  /** Silence for this long takes a node out of placement. */
  suspectMs: number;
  /** A replica that is silent for this long loses its turns. */
  presenceMs: number;
  /** If no replica could hear nodes for this long, that was an outage. */
  outageMs: number;
  /** How long nodes get to be heard after an outage. */
  graceMs: number;
  /** How long a request waits for an upload. */
  uploadWaitMs: number;
  /** How long a request waits for a rebuild. */
  rebuildWaitMs: number;
}

export function limitsFor(unscaledLeaseMs: number, scale: number): Limits {
  const leaseMs = unscaledLeaseMs * scale;
  const marginMs = Math.max(2000 * scale, Math.ceil(leaseMs / 10));
  const scaled = (ms: number) => Math.ceil(ms * scale);
  return {
    leaseMs: Math.ceil(leaseMs),
    marginMs: Math.ceil(marginMs),
    suspectMs: scaled(Math.min(10_000, unscaledLeaseMs)),
    presenceMs: scaled(5000),
    outageMs: scaled(2500),
    graceMs: Math.min(scaled(30_000), Math.ceil(leaseMs + marginMs)),
    uploadWaitMs: scaled(120_000),
    rebuildWaitMs: scaled(10_000),
  };
}
