import { heartbeat, OffshootError, type Heartbeat, type NodeStatus } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import { z } from 'zod';
import { keys } from './keys';

/** Silence for this long takes a node out of placement. */
export const SUSPECT_MS = 15_000;
/** How far back a sandbox's end may be put when its node and the scheduler both crash. */
const RECORD_EVERY_MS = 5000;

/** A stored format. */
const nodeRecord = z.object({ version: z.literal(1), heartbeat, seenAt: z.string() });

interface Node {
  heartbeat: Heartbeat;
  /** The wall time of the last heartbeat, and of the last one before the node's latest return. */
  seenAt: string;
  seenBeforeReturnAt?: string;
  /** Silence counts from here, on the monotonic clock. */
  heardMs: number;
  recordedMs: number;
  /** False for a node that is known only from Redis. */
  heard: boolean;
  /** Starts that were sent there and have not ended. */
  starting: number;
  /** The number of the last errand that it was given. */
  lastErrand?: number;
}

/** The nodes, as their heartbeats describe them. */
export class Nodes {
  private readonly nodes = new Map<string, Node>();
  private errands = 0;

  constructor(
    private readonly redis: Pick<Redis, 'hset' | 'hgetall'>,
    private readonly limits: { leaseMs: number; suspectMs: number },
    private readonly clock: () => number = () => performance.now(),
  ) {}

  async load(): Promise<void> {
    for (const [id, json] of Object.entries(await viaRedis(this.redis.hgetall(keys.nodes)))) {
      const { heartbeat, seenAt } = nodeRecord.parse(JSON.parse(json));
      const now = this.clock();
      this.nodes.set(id, {
        heartbeat,
        seenAt,
        heardMs: now,
        recordedMs: now,
        heard: false,
        starting: 0,
      });
    }
  }

  /** True if the node may have changed unseen: it is new to us, restarted, or back from silence. */
  hear(beat: Heartbeat): boolean {
    const { id } = beat.status;
    const known = this.nodes.get(id);
    const returned =
      !known?.heard || known.heartbeat.incarnation !== beat.incarnation || this.isDead(id);
    const now = this.clock();
    const news = { heartbeat: beat, seenAt: new Date().toISOString(), heardMs: now, heard: true };
    const node: Node = known ?? { ...news, recordedMs: now, starting: 0 };
    if (returned) node.seenBeforeReturnAt = known?.seenAt;
    this.nodes.set(id, Object.assign(node, news));
    if (returned || beat.status.state !== 'ready' || now - node.recordedMs > RECORD_EVERY_MS) {
      node.recordedMs = now;
      const json = JSON.stringify({ version: 1, heartbeat: beat, seenAt: node.seenAt });
      // Redis being away is logged where it is noticed, and a later heartbeat writes this again.
      this.redis.hset(keys.nodes, id, json).catch(() => undefined);
    }
    return returned;
  }

  /** Silence says nothing about a node while we are the ones who are cut off. */
  excuseSilence(): void {
    for (const node of this.nodes.values()) node.heardMs = this.clock();
  }

  /** The node has been silent for a whole lease. */
  isDead(id: string): boolean {
    const node = this.nodes.get(id);
    return node !== undefined && this.clock() - node.heardMs > this.limits.leaseMs;
  }

  dead(): string[] {
    return [...this.nodes.keys()].filter((id) => this.isDead(id));
  }

  /** The last moment at which a guest that vanished with its node is known to have run. */
  lastAliveAt(id: string): string | undefined {
    const node = this.nodes.get(id);
    return this.isDead(id) ? node?.seenAt : node?.seenBeforeReturnAt;
  }

  urlOf(id: string): string | null {
    return this.nodes.get(id)?.heartbeat.url ?? null;
  }

  list(): NodeStatus[] {
    return [...this.nodes.values()]
      .map((node) => this.statusOf(node))
      .sort((a, b) => a.id.localeCompare(b.id, 'en', { numeric: true }));
  }

  /** Refuses a node that cannot start a guest now. */
  requireReady(id: string): void {
    const node = this.nodes.get(id);
    const state = node ? this.statusOf(node).state : 'unknown';
    if (state === 'ready') return;
    throw new OffshootError('unavailable', `node ${id}, which holds the snapshot, is ${state}`);
  }

  /** The ready node that is least full, counting starts in flight. */
  pick(): string {
    const fullness = ({ heartbeat: { status }, starting }: Node) =>
      (status.sandboxes + starting) / status.maxSandboxes;
    return this.bestBy(fullness).heartbeat.status.id;
  }

  /** Boots and builds are not sandboxes, so no heartbeat counts them. Nodes take them in turn. */
  pickForErrand(): { nodeId: string; url: string } {
    const node = this.bestBy(({ lastErrand = 0 }) => lastErrand);
    node.lastErrand = ++this.errands;
    return { nodeId: node.heartbeat.status.id, url: node.heartbeat.url };
  }

  /** Counts a start against its node, from now until a heartbeat does. */
  async counting<T>(id: string, start: () => Promise<T>): Promise<T> {
    const node = this.nodes.get(id);
    if (!node) return start();
    node.starting++;
    try {
      const started = await start();
      node.heartbeat.status.sandboxes++;
      return started;
    } finally {
      node.starting--;
    }
  }

  private bestBy(cost: (node: Node) => number): Node {
    const [best] = [...this.nodes.values()]
      .filter((node) => this.statusOf(node).state === 'ready')
      .sort((a, b) => cost(a) - cost(b));
    if (!best) throw new OffshootError('unavailable', 'no node is ready');
    return best;
  }

  private statusOf({ heartbeat: { status }, heardMs }: Node): NodeStatus {
    const silent = this.clock() - heardMs > Math.min(this.limits.suspectMs, this.limits.leaseMs);
    return silent ? { ...status, state: 'down' } : status;
  }
}
