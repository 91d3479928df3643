import { spawn, type ChildProcess } from 'node:child_process';
import { appendFileSync, closeSync, openSync } from 'node:fs';
import { waitFor } from '@offshoot/testing';
import { allProcesses } from './processes';
import { signal } from './shell';

const RESTART_MS = 500;

export interface DaemonSpec {
  name: string;
  argv: string[];
  env: Record<string, string | undefined>;
  cwd: string;
  logFile: string;
  /** The command prefix that leads into a node. It stays as the daemon's parent. */
  enter?: string[];
  isReady(): Promise<boolean>;
  /** It ended, and no fault was meant to end it. */
  onCrash(how: string): void;
}

/** One process of the cluster. Like a supervisor, this starts it again if it ends by itself. */
export class Daemon {
  /** While set, the process has a reason to end, and its end is no crash. */
  mayExit = false;
  private child: ChildProcess | undefined;
  private wanted = false;

  constructor(readonly spec: DaemonSpec) {}

  /** That of the process itself, and of the one that leads into its node. */
  get pids(): number[] {
    const pid = this.child?.pid;
    if (pid === undefined || !this.spec.enter) return pid === undefined ? [] : [pid];
    return [...allProcesses().flatMap((each) => (each.parent === pid ? [each.pid] : [])), pid];
  }

  get rootPid(): number | undefined {
    return this.child?.pid;
  }

  async start(): Promise<void> {
    this.wanted = true;
    this.launch();
    await this.ready();
  }

  async ready(): Promise<void> {
    await waitFor(() => this.spec.isReady()).catch((cause: unknown) => {
      throw new Error(`${this.spec.name} did not become ready`, { cause });
    });
  }

  /** It stays down until `start`. */
  async stop(name: NodeJS.Signals): Promise<void> {
    this.wanted = false;
    const [pid] = this.pids;
    if (pid !== undefined) signal(pid, name);
    const { child } = this;
    await waitFor(() => {
      if (child?.pid === undefined || this.child !== child) return true;
      // nsenter stops itself when its child stops, and could then not pass the end on.
      if (this.spec.enter) signal(child.pid, 'SIGCONT');
      return false;
    });
  }

  /** Stops the process, until the returned function is called. */
  suspend(): () => void {
    const { pids } = this;
    // An nsenter that we stopped too might stop itself only after it has been continued.
    for (const pid of pids.slice(0, 1)) signal(pid, 'SIGSTOP');
    return () => pids.forEach((pid) => signal(pid, 'SIGCONT'));
  }

  private launch(): void {
    if (this.child || !this.wanted) return;
    const { argv, enter = [], env, cwd, logFile } = this.spec;
    const [program = '', ...words] = [...enter, ...argv];
    appendFileSync(logFile, `--- started at ${new Date().toISOString()}\n`);
    const log = openSync(logFile, 'a');
    const child = spawn(program, words, { cwd, env, detached: true, stdio: ['ignore', log, log] });
    closeSync(log);
    this.child = child;
    child.once('exit', (code, signalName) => {
      this.child = undefined;
      if (!this.wanted) return;
      if (!this.mayExit) this.spec.onCrash(`${this.spec.name} ended with ${signalName ?? code}`);
      setTimeout(() => this.launch(), RESTART_MS);
    });
  }
}
