/** How long after a fault is healed a heartbeat may still be on its way. */
const RECONNECT_MS = 3000;

/** What a fault did, as far as the platform's promises care. */
export type Effect =
  /** The guests of a node, or one of them, lost their VMM or their blockd. */
  | { kind: 'killed'; nodeId: string; sandboxId?: string }
  /** A node could not renew its lease. Without `nodeId`, no node could. */
  | { kind: 'silent'; nodeId?: string }
  /** Without `nodeId`, it is the store's disk. */
  | { kind: 'full'; nodeId?: string }
  | { kind: 'wiped'; nodeId: string }
  /** A layer, which a whole family may share, or one sandbox's manifest. */
  | { kind: 'damaged'; where: 'node' | 'store'; family: string; sandboxId?: string };

interface Harm {
  fault: string;
  effect: Effect;
  fromMs: number;
  toMs: number;
}

/** The faults that were injected, and so the only excuses that there are. Each answer names one. */
export class Harms {
  private readonly all: Harm[] = [];

  constructor(
    private readonly leaseMs: number,
    private readonly now: () => number = Date.now,
  ) {}

  /** Lasts until the returned function is called. */
  begin(fault: string, effect: Effect): () => void {
    const harm = { fault, effect, fromMs: this.now(), toMs: Infinity };
    this.all.push(harm);
    return () => void (harm.toMs = this.now());
  }

  killed(nodeId: string, sandboxId: string, sinceMs: number): string | undefined {
    return this.find(
      (e) => e.kind === 'killed' && e.nodeId === nodeId && (e.sandboxId ?? sandboxId) === sandboxId,
      sinceMs,
    );
  }

  /** Without `nodeId`, any disk. */
  full(sinceMs: number, nodeId?: string): string | undefined {
    return this.find((e) => e.kind === 'full' && (nodeId ?? e.nodeId) === e.nodeId, sinceMs);
  }

  wiped(nodeId: string, sinceMs: number): string | undefined {
    return this.find((e) => e.kind === 'wiped' && e.nodeId === nodeId, sinceMs);
  }

  /** Whether a fault has kept the node's heartbeats away at all. */
  silenced(nodeId: string, sinceMs: number): string | undefined {
    return this.find(
      (e) => e.kind === 'silent' && (e.nodeId ?? nodeId) === nodeId,
      sinceMs - this.leaseMs,
    );
  }

  /** Damage is never repaired. Without `where`, in either place. */
  damaged(family: string, sandboxId: string, where?: 'node' | 'store'): string | undefined {
    return this.find(
      (e) =>
        e.kind === 'damaged' &&
        e.family === family &&
        (e.sandboxId ?? sandboxId) === sandboxId &&
        (where ?? e.where) === e.where,
      0,
    );
  }

  /**
   * Whether faults, alone or in a row, kept a node silent for a lease. Each counts up to twice its
   * length, since TCP and clients double their waits while a peer is away.
   */
  lapsed(nodeId: string, sinceMs: number): string | undefined {
    const now = this.now();
    let [fromMs, toMs] = [0, -Infinity];
    for (const harm of this.all) {
      const { effect } = harm;
      if (effect.kind !== 'silent' || (effect.nodeId ?? nodeId) !== nodeId) continue;
      if (harm.fromMs > toMs) fromMs = harm.fromMs;
      const backoffMs = Math.min(harm.toMs - harm.fromMs, this.leaseMs);
      toMs = Math.max(toMs, Math.min(harm.toMs + backoffMs + RECONNECT_MS, now));
      if (toMs >= sinceMs && toMs - fromMs >= this.leaseMs) return 'a lapsed lease';
    }
    return undefined;
  }

  private find(matches: (effect: Effect) => boolean, sinceMs: number): string | undefined {
    return this.all.findLast(({ effect, toMs }) => toMs >= sinceMs && matches(effect))?.fault;
  }
}
