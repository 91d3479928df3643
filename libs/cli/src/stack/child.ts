import { spawn } from 'node:child_process';
import { closeSync } from 'node:fs';
import { scaled, waitUntil } from '../time-scale';
import type { LogFile } from './log-file';
import type { Part } from './plan';
import {
  groupMembers,
  identify,
  isAlive,
  signalProcess,
  type ProcessIdentity,
} from './process-identity';
import type { ProcessRecord } from './run-record';

/** A service's way to say that a restart will not help. */
const EXIT_UNUSABLE = 78;
/** A process that has lived this long is restarted at once. */
const STEADY_MS = 10_000;
const FIRST_BACKOFF_MS = 250;
const MAX_BACKOFF_MS = 10_000;
const READY_POLL_MS = 20;
const KILL_TIMEOUT_MS = 30_000;

export interface ChildEvents {
  changed(): void;
  report(message: string): void;
}

/** Keeps one process of the stack running, from `start` or `adopt` until `stop`. */
export class Child {
  state: ProcessRecord['state'] = 'stopped';
  identity: ProcessIdentity | null = null;
  /** Crashes since the process last ran steadily, and the account of the last one. */
  crashes = 0;
  lastCrash = '';
  /** The last stop ended in a kill, so the process could not clear up. */
  wasKilled = false;
  private url: string | null = null;
  private exitSignal?: Promise<NodeJS.Signals | null>;
  private timer?: NodeJS.Timeout;

  constructor(
    readonly part: Part,
    readonly log: LogFile,
    private readonly events: ChildEvents,
  ) {}

  get record(): ProcessRecord {
    return { name: this.part.name, state: this.state, identity: this.identity, url: this.url };
  }

  /** Takes charge of a process that an earlier supervisor started, in order to stop it. */
  adopt({ identity, url }: ProcessRecord): void {
    this.identity = identity;
    this.url = url;
    this.state = 'ready';
  }

  start(): void {
    try {
      this.launch();
    } catch (error) {
      this.crashed((error as Error).message, 0, false);
    }
  }

  /** Asks the process to end, and kills it at the deadline. Returns what went wrong. */
  async stop(deadlineMs: number): Promise<string[]> {
    const { identity, part } = this;
    clearTimeout(this.timer);
    const problems: string[] = [];
    this.wasKilled = false;
    if (identity && isAlive(identity)) {
      const wasReady = this.state === 'ready';
      this.enter('stopping');
      this.log.mark();
      signalProcess(identity, part.server?.stopSignal ?? 'SIGTERM');
      if (!(await waitUntil(() => !isAlive(identity), deadlineMs))) {
        problems.push(`did not stop within ${deadlineMs / 1000} s, and was killed`);
        this.wasKilled = true;
      } else if (wasReady && (await this.exitSignal)) {
        problems.push(`was ended by ${await this.exitSignal} while it stopped`);
        this.wasKilled = true;
      }
      const isGone = () => {
        const members = groupMembers(identity);
        for (const member of members) signalProcess(member, 'SIGKILL');
        return members.length === 0;
      };
      if (!(await waitUntil(isGone, scaled(KILL_TIMEOUT_MS)))) {
        problems.push(`process group ${identity.pid} survives SIGKILL`);
      }
      // The log, unlike the exit code, is there for an adopted process too.
      problems.push(...this.log.fatalMessages());
    }
    if (identity && !isAlive(identity)) this.identity = null;
    this.url = null;
    this.enter('stopped');
    return problems.map((problem) => `${part.name}: ${problem}`);
  }

  private launch(): void {
    const { server } = this.part;
    const { command, args, cwd, env } = this.part.prepare();
    const fd = this.log.openForAppend();
    this.log.mark();
    let child;
    try {
      // Its own session keeps a terminal's Ctrl-C from it, so that the stop has an order.
      const channel = server ? [] : (['ipc'] as const);
      child = spawn(command, args, {
        cwd,
        env,
        detached: true,
        stdio: ['ignore', fd, fd, ...channel],
      });
    } finally {
      closeSync(fd);
    }
    const startedAt = performance.now();
    const ready = (url: string) => {
      if (this.state !== 'starting') return;
      clearTimeout(this.timer);
      this.url = url;
      this.enter('ready');
    };
    const ended = (how: string, isFinal: boolean) => {
      if (this.state !== 'starting' && this.state !== 'ready') return;
      const words = how.includes('SIGKILL') ? '' : this.log.lastWords();
      this.crashed(words ? `${how}: ${words}` : how, performance.now() - startedAt, isFinal);
    };
    child.on('error', (error) => ended(`could not be started (${error.message})`, false));
    child.on('exit', (code, signal) =>
      ended(signal ? `was ended by ${signal}` : `exited with code ${code}`, code === EXIT_UNUSABLE),
    );
    this.exitSignal = new Promise((resolve) => child.on('exit', (_, signal) => resolve(signal)));
    child.on('message', (message: { ready?: unknown; url?: unknown } | null) => {
      if (message?.ready === true) ready(String(message.url));
    });
    if (server) {
      // A port that answers could be another program's. The log is this process's own.
      const check = () => this.log.recent().includes(server.readyLine) && ready(server.url);
      this.timer = setInterval(check, READY_POLL_MS);
    }
    this.identity = child.pid === undefined ? null : identify(child.pid);
    this.enter('starting');
  }

  private crashed(how: string, livedMs: number, isFinal: boolean): void {
    clearTimeout(this.timer);
    this.crashes = livedMs > STEADY_MS ? 1 : this.crashes + 1;
    this.lastCrash = `${this.part.name} ${how}`;
    this.identity = this.url = null;
    this.enter(isFinal ? 'failed' : 'restarting');
    if (isFinal) return this.events.report(`${this.lastCrash}; a restart would not help`);
    const waitMs = backoffMs(this.crashes);
    this.events.report(`${this.lastCrash}; restarting it${waitMs ? ` in ${waitMs} ms` : ''}`);
    this.timer = setTimeout(() => this.start(), waitMs);
  }

  private enter(state: ProcessRecord['state']): void {
    this.state = state;
    this.events.changed();
  }
}

export const backoffMs = (crashes: number) =>
  crashes <= 1 ? 0 : Math.min(FIRST_BACKOFF_MS * 2 ** (crashes - 2), MAX_BACKOFF_MS);
