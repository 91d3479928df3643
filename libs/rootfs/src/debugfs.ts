import type { ChildProcessWithoutNullStreams } from 'node:child_process';
import { ending, killConfined, spawnConfined, toolFailure } from './confined';
import { doesNotFit } from './limits';

/** How long debugfs may take over one command. The slowest copies a file of many GiB. */
const COMMAND_TIMEOUT_MS = 1_800_000;
const BATCH_COMMANDS = 256;
const ECHO = 'debugfs: ';
const BANNER = /^debugfs \d[^\n]*\n/;
const ALLOCATED = 'Allocated inode: ';
const OUT_OF_ROOM = /Could not allocate (block|inode)/;

/**
 * A confined debugfs that takes commands as they come. It carries on after an error and exits
 * with 0, so its output is held to exactly what is expected: a banner, an echo of each command as
 * it starts, and the number of each new inode. Anything else is a failure.
 */
export class Debugfs {
  /** Commands given, and how many of them are known to have ended. */
  sent = 0;
  done = 0;
  private started = 0;
  private batch: string[] = [];
  private readonly expectedInodes: number[] = [];
  private partialLine = '';
  private complaints = '';
  private failure: Error | null = null;
  private running = true;
  private wake: () => void = () => undefined;
  private readonly child: ChildProcessWithoutNullStreams;
  private readonly ended: Promise<void>;

  constructor(
    dir: string,
    private readonly image: string,
    diskBytes: number,
    private readonly signal: AbortSignal,
  ) {
    // A hole in the image means "as in the layers below", so zeros must really be written.
    const env = { UNIX_IO_NOZEROOUT: '1', DEBUGFS_PAGER: '__none__' };
    this.child = spawnConfined(dir, ['debugfs', '-w', '-f', '-', image], env);
    // A broken pipe means that debugfs has ended, which is reported below.
    this.child.stdin.on('error', () => undefined);
    this.child.stdout.setEncoding('latin1').on('data', (text: string) => this.hear(text));
    this.child.stderr.setEncoding('latin1').on('data', (text: string) => {
      this.complaints = (this.complaints + text).slice(0, 4000);
      if (this.complaints.replace(BANNER, '').includes('\n')) this.kill();
    });
    signal.addEventListener('abort', this.kill);
    this.ended = ending(this.child).then((how) => {
      signal.removeEventListener('abort', this.kill);
      this.running = false;
      const said = this.complaints.replace(BANNER, '');
      const unfinished = this.started < this.sent || this.expectedInodes.length > 0;
      if (OUT_OF_ROOM.test(said)) this.failure = doesNotFit('the files', diskBytes);
      else if (said || how || unfinished || !this.child.stdin.writableEnded) {
        this.failure ??= toolFailure('debugfs', `${said}${how ?? 'ended early'}`);
      }
      this.wake();
    });
  }

  /** `command` is bytes, as latin1. `inode` is the one that it must say it has allocated. */
  run(command: string, inode?: number): void {
    if (inode !== undefined) this.expectedInodes.push(inode);
    this.sent++;
    if (this.batch.push(command) >= BATCH_COMMANDS) this.flush();
  }

  flush(): void {
    if (this.batch.length > 0) this.child.stdin.write(`${this.batch.join('\n')}\n`, 'latin1');
    this.batch = [];
  }

  /** Throws if debugfs has failed, or the work is cancelled. */
  check(): void {
    this.signal.throwIfAborted();
    if (this.failure) throw this.failure;
  }

  /** Waits until the first `count` commands have ended. */
  async reach(count: number): Promise<void> {
    // Only the next command's echo tells that one has ended. This one does nothing.
    if (count >= this.sent) this.run('cd .');
    this.flush();
    await this.until(() => this.done >= count);
  }

  /** Waits until the image shows all commands so far. */
  async writeOut(): Promise<void> {
    this.run('close');
    this.run(`open -w ${this.image}`);
    await this.reach(this.sent);
  }

  /** Ends debugfs, and waits until everything is written to the image. */
  async finish(): Promise<void> {
    this.flush();
    this.child.stdin.end();
    await this.until(() => false);
  }

  /** Safe to call at any time. */
  async stop(): Promise<void> {
    this.kill();
    await this.ended;
  }

  private readonly kill = (): void => killConfined(this.child);

  private async until(condition: () => boolean): Promise<void> {
    const timer = setTimeout(() => this.fail('stopped answering'), COMMAND_TIMEOUT_MS);
    while (this.running && !condition()) {
      await new Promise<void>((resolve) => (this.wake = resolve));
      timer.refresh();
    }
    clearTimeout(timer);
    this.check();
  }

  private fail(problem: string): void {
    this.failure ??= toolFailure('debugfs', `${problem}\n${this.complaints}`);
    this.kill();
  }

  private hear(text: string): void {
    const lines = (this.partialLine + text).split('\n');
    this.partialLine = lines.pop() ?? '';
    for (const line of lines) {
      if (line.startsWith(ECHO)) this.done = this.started++;
      else if (line === '')
        continue; // kill_file prints one.
      else if (line !== `${ALLOCATED}${this.expectedInodes.shift()}`) this.fail(`said ${line}`);
    }
    this.wake();
  }
}
