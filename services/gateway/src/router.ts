import { setTimeout as sleep } from 'node:timers/promises';
import type { Bus } from '@offshoot/bus';
import {
  hasCode,
  isAbsence,
  OffshootError,
  schedulerCalls,
  silenceOf,
  stateError,
  type Absence,
  type Sandbox,
} from '@offshoot/contracts';
import { InFlight } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import type { z } from 'zod';
import { SilentNodes } from './silent-nodes';
import { Sleepers } from './sleepers';
import { throughRestart } from './through-restart';
import { wakesOnDemand, type Wake } from './waker';

const ROUTES_KEPT = 100_000;
const MAX_FAILURES = 3;
/** Each miss means that the sandbox stopped and started again in between. */
const MAX_MISSES = 1000;
const PAUSE_POLL_MS = 250;
const MAX_PAUSE_WAIT_MS = 3600_000;

type Located = z.output<typeof schedulerCalls.locate.result>;

export interface Route {
  nodeId: string;
  nodeUrl: string | null;
}

/** What to do when a sandbox stops under a request that had reached it. */
export interface Interruptible<T> {
  /** Gives the result for a sandbox that is lost or deleted, or that has forgotten the request. */
  onGone(cause: string): T;
  /** Completes "the sandbox is still paused; ...". */
  advice: string;
}

export interface Delivery<T> {
  interruptible?: Interruptible<T>;
  /** It only waits for news, so it ends no pause. `nothing` is its answer if there is none. */
  poll?: { waitMs: number; nothing: T };
}

/** What never changes about a sandbox, or only once. */
interface Known extends Pick<Sandbox, 'history'> {
  /** It is a group's member, and the scheduler may not know that it is in use. */
  isFresh: boolean;
}

/** Sends requests straight to a sandbox's node, and asks the scheduler only when that fails. */
export class Router {
  private readonly nodeIds = new LRUCache<string, string>({ max: ROUTES_KEPT });
  private readonly known = new LRUCache<string, Known>({ max: ROUTES_KEPT });
  private readonly sleepers: Sleepers;
  private readonly silentNodes: SilentNodes;
  private readonly polls = new InFlight<Located>();

  constructor(
    private readonly bus: Bus,
    private readonly timeoutScale: number,
    private readonly wake: Wake,
  ) {
    this.sleepers = new Sleepers(bus);
    this.silentNodes = new SilentNodes(bus);
  }

  remember({ id, nodeId, history, group, state, epoch }: Sandbox): void {
    this.nodeIds.set(id, nodeId);
    this.known.set(id, this.known.get(id) ?? { history, isFresh: group !== null });
    if (state === 'running') this.sleepers.notice(id, epoch);
  }

  /** Comes before a request for the guest, so that a group's member is never replaced unnoticed. */
  async engage(project: string, id: string): Promise<void> {
    const known = this.known.get(id);
    if (known && !known.isFresh) return;
    const sandbox = await throughRestart(this.timeoutScale, () =>
      this.bus.call(schedulerCalls.engage, { project, id }),
    );
    this.known.set(id, { history: sandbox.history, isFresh: false });
    this.remember(sandbox);
  }

  /** A sandbox's policy never changes. */
  async historyOf(project: string, id: string): Promise<Sandbox['history']> {
    return (this.known.get(id) ?? (await this.find(project, id))).history;
  }

  /** Throws unless the project has this sandbox. */
  async find(project: string, id: string): Promise<Sandbox> {
    const { sandbox } = await this.bus.call(schedulerCalls.locate, { project, id, verify: false });
    if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
    return sandbox;
  }

  /** Where the sandbox runs, once any operation on it has ended. Throws if it does not run. */
  async locateRunning(project: string, id: string, wakes = true): Promise<Route> {
    let located = await this.locate(project, id, true);
    if (wakes && this.known.get(id)?.isFresh) {
      await this.engage(project, id);
      located = await this.locate(project, id, true);
    }
    if (wakes && wakesOnDemand(located.sandbox)) {
      await this.wake(located.sandbox);
      located = await this.locate(project, id, true);
    }
    if (located.sandbox.state !== 'running') throw stateError(located.sandbox, 'running');
    return { nodeId: located.sandbox.nodeId, nodeUrl: located.nodeUrl };
  }

  /**
   * Calls `send` until the sandbox's node answers it, so `send` must be safe to repeat. With
   * `interruptible`, a request that a pause cut short goes on after the resume.
   */
  async deliver<T>(
    project: string,
    id: string,
    send: (nodeId: string) => Promise<T | Absence>,
    { interruptible, poll }: Delivery<T> = {},
  ): Promise<T> {
    if (!this.known.has(id)) await this.locate(project, id, false);
    await this.engage(project, id);
    let nodeId = this.nodeIds.get(id) ?? (await this.locate(project, id, false)).sandbox.nodeId;
    const firstSentMs = performance.now();
    let reached = false;
    for (let misses = 0, failures = 0; misses < MAX_MISSES; misses++) {
      let quietIn: number | undefined;
      try {
        const answer = await this.silentNodes.unlessSilent(nodeId, send(nodeId));
        if (!isAbsence(answer)) return answer;
        reached ||= answer.interrupted;
        ({ quietIn } = answer);
      } catch (error) {
        if (!hasCode(error, 'unavailable') || ++failures >= MAX_FAILURES) throw error;
      }
      let located = await this.locate(project, id, true);
      if (interruptible && reached) located = await this.afterPause(located, interruptible.advice);
      const { parked, epoch } = located.sandbox;
      if (poll && parked && quietIn === epoch) {
        const leftMs = firstSentMs + poll.waitMs - performance.now();
        if (!(await this.sleepers.wait({ sandboxId: id, epoch }, leftMs))) return poll.nothing;
        located = await this.locate(project, id, true);
      }
      if (located.sandbox.parked || (!poll && !reached)) located = await this.awake(located);
      const { sandbox, rewoundMsAgo } = located;
      if (interruptible) {
        const gone = sandbox.state === 'lost' || (sandbox.state === 'deleted' && reached);
        if (gone) return interruptible.onGone(sandbox.cause ?? 'it was deleted');
        const rewound = rewoundMsAgo !== null && rewoundMsAgo < performance.now() - firstSentMs;
        if (rewound) return interruptible.onGone('it was taken back to an earlier state');
      }
      if (sandbox.state !== 'running' && !sandbox.parked) throw stateError(sandbox, 'running');
      ({ nodeId } = sandbox);
    }
    throw new OffshootError('unavailable', `sandbox ${id} keeps stopping`);
  }

  private async awake(located: Located): Promise<Located> {
    const { sandbox } = located;
    if (!wakesOnDemand(sandbox)) return located;
    const woken = await this.wake(sandbox);
    return woken ? { ...located, sandbox: woken } : this.locate(sandbox.project, sandbox.id, true);
  }

  /** All the requests that wait for one sandbox share one poll. */
  private async afterPause(located: Located, advice: string): Promise<Located> {
    const { project, id } = located.sandbox;
    const deadline = performance.now() + MAX_PAUSE_WAIT_MS;
    while (located.sandbox.state === 'paused' && !located.sandbox.parked) {
      if (performance.now() > deadline) {
        throw new OffshootError('wrong_state', `sandbox ${id} is still paused; ${advice}`);
      }
      located = await this.polls.share(id, () =>
        sleep(PAUSE_POLL_MS).then(() => this.locate(project, id, true)),
      );
    }
    return located;
  }

  private async locate(project: string, id: string, verify: boolean) {
    const located = await throughRestart(this.timeoutScale, () =>
      this.bus.call(schedulerCalls.locate, { project, id, verify }),
    );
    const { sandbox, nodeSilent } = located;
    if (nodeSilent) {
      this.nodeIds.delete(id);
      throw silenceOf(sandbox.nodeId);
    }
    this.remember(sandbox);
    return located;
  }
}
