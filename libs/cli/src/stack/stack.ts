import { scaled, waitUntil } from '../time-scale';
import { Child } from './child';
import type { Home } from './home';
import { LogFile } from './log-file';
import { STAGES, type Part, type Stage } from './plan';
import { identify } from './process-identity';
import { isRunning, writeRun, type ProcessRecord, type RunRecord } from './run-record';

export const START_TIMEOUT_MS = 180_000;
/** A node pauses every sandbox before it ends. */
export const STOP_TIMEOUT_MS: Record<Stage, number> = {
  gateway: 30_000,
  nodes: 900_000,
  services: 60_000,
  servers: 60_000,
};
const MAX_START_CRASHES = 3;
const NODE_RETURN_TIMEOUT_MS = 60_000;
const TRIM_INTERVAL_MS = 1000;

const isHopeless = ({ state, crashes }: Child) =>
  state === 'failed' || (state === 'restarting' && crashes >= MAX_START_CRASHES);

export type Report = (message: string) => void;

/** The processes of one home, and their record. Its user holds the home's lock. */
export class Stack {
  readonly children: Child[];
  private phase: RunRecord['phase'] = 'starting';
  private mayHaveGuests = false;
  private readonly problems: string[] = [];
  private readonly trimmer = setInterval(() => this.trimLogs(), TRIM_INTERVAL_MS).unref();

  constructor(
    private readonly home: Home,
    parts: Part[],
    private readonly report: Report,
  ) {
    const events = { changed: () => this.save(), report };
    this.children = parts.map(
      (part) => new Child(part, new LogFile(home.logFile(part.name)), events),
    );
  }

  /** Starts all that does not run, and waits until it is ready. Throws the first cause if not. */
  async start(signal: AbortSignal, stages: readonly Stage[] = STAGES): Promise<void> {
    const wanted = this.children.filter(
      ({ part, state }) => state === 'stopped' && stages.includes(part.stage),
    );
    // Finding a program missing now is better than stopping half a stack for it.
    for (const child of wanted) child.part.prepare();
    for (const child of wanted) child.start();
    const waiting = () => wanted.filter(({ state }) => state !== 'ready');
    const isReady = () => {
      signal.throwIfAborted();
      const failed = wanted.find(isHopeless);
      if (failed) throw new Error(`${failed.lastCrash} (see ${failed.log.path})`);
      return waiting().length === 0;
    };
    if (!(await waitUntil(isReady, scaled(START_TIMEOUT_MS)))) {
      const names = waiting().map(({ part }) => part.name);
      throw new Error(`${names.join(', ')} did not get ready (see ${this.home.path('logs')})`);
    }
  }

  markRunning(): void {
    this.phase = 'running';
    this.mayHaveGuests = true;
    this.save();
  }

  /** Stops a dead supervisor's processes, first bringing back its nodes and all they need. */
  async stopLeftovers(leftovers: ProcessRecord[]): Promise<string[]> {
    this.phase = 'stopping';
    for (const child of this.children) {
      const record = leftovers.find(({ name }) => name === child.part.name);
      if (record && isRunning(record)) child.adopt(record);
    }
    const nodes = this.children.filter(({ part }) => part.stage === 'nodes');
    const recorded = leftovers.filter(({ identity }) => identity).map(({ name }) => name);
    if (nodes.some(({ part }) => recorded.includes(part.name))) {
      this.mayHaveGuests = true;
      await this.start(new AbortController().signal, ['nodes', 'services', 'servers']).catch(
        (error: Error) => this.problems.push(error.message),
      );
    }
    return this.stop();
  }

  /** Stops stage by stage, still restarting later stages. Returns what went wrong. */
  async stop(): Promise<string[]> {
    this.phase = 'stopping';
    for (const stage of STAGES) {
      const children = this.children.filter(({ part }) => part.stage === stage);
      const problems = await Promise.all(children.map((child) => this.stopChild(child)));
      this.problems.push(...problems.flat());
      for (const { part } of children) {
        await part.clear?.().catch((error: Error) => {
          this.problems.push(`${part.name}: ${error.message}`);
        });
      }
    }
    clearInterval(this.trimmer);
    this.phase = 'stopped';
    this.save();
    return this.problems;
  }

  /** The VMs of a node that was killed live on until its next process has started. */
  private async stopChild(child: Child): Promise<string[]> {
    const deadlineMs = scaled(STOP_TIMEOUT_MS[child.part.stage]);
    if (child.part.stage !== 'nodes' || !this.mayHaveGuests) return child.stop(deadlineMs);
    const stopOnceStarted = async () => {
      const isSettled = () => ['ready', 'stopped'].includes(child.state) || isHopeless(child);
      await waitUntil(isSettled, scaled(NODE_RETURN_TIMEOUT_MS));
      return child.stop(deadlineMs);
    };
    const problems = await stopOnceStarted();
    if (!child.wasKilled) return problems;
    child.start();
    return [...problems, ...(await stopOnceStarted())];
  }

  private save(): void {
    const supervisor = identify(process.pid);
    if (!supervisor) throw new Error('the stack needs /proc');
    const { phase, problems } = this;
    const processes = this.children.map((child) => child.record);
    try {
      writeRun(this.home, { version: 1, phase, supervisor, processes, problems });
    } catch (error) {
      // A full disk must not end the supervision.
      this.report(`cannot write ${this.home.runFile}: ${(error as Error).message}`);
    }
  }

  private trimLogs(): void {
    const own = new LogFile(this.home.logFile('supervisor'));
    // A server that is starting shows its readiness in its log.
    const settled = this.children.filter(({ part, state }) => !part.server || state !== 'starting');
    for (const log of [own, ...settled.map((child) => child.log)]) {
      try {
        log.trim();
      } catch {
        // Only the copy of the old lines can fail, on a full disk, and the log is short by then.
      }
    }
  }
}
