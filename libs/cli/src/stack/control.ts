import { spawn } from 'node:child_process';
import { closeSync, existsSync } from 'node:fs';
import { scaled, waitUntil } from '../time-scale';
import type { Home } from './home';
import { tryLock } from './lock';
import { LogFile } from './log-file';
import { inheritedEnvironment } from './plan';
import { isAlive, signalProcess, type ProcessIdentity } from './process-identity';
import { findBundle } from './programs';
import { readRun } from './run-record';
import { requireSetUp } from './set-up';
import { checkNodeCount, LOOPBACK, readSettings, type Wanted } from './settings';
import { START_TIMEOUT_MS, STOP_TIMEOUT_MS, type Report } from './stack';
import { chooseStore } from './store-choice';
import { stopLeftovers, stopRequests, supervise, untilUsable } from './supervise';
import type { StackSummary } from './supervise';

const LOCK_POLL_MS = 100;
/** No other holder of the lock needs longer to get a stack up or down. */
const TURN_TIMEOUT_MS = Object.values(STOP_TIMEOUT_MS).reduce(
  (a, b) => a + b,
  3 * START_TIMEOUT_MS,
);

/** What a detached supervisor tells the `up` that started it. */
type News = { report: string } | { ready: StackSummary } | { failed: string };

export interface UpListener {
  report: Report;
  ready(summary: StackSummary, wasUp: boolean): void;
}

/** Waits for the home's lock. Returns null, without it, once `instead` returns true. */
async function takeTurn(home: Home, instead: () => boolean): Promise<number | null> {
  let lock: number | null = null;
  const isOurTurn = () => (lock = tryLock(home)) !== null || instead();
  if (await waitUntil(isOurTurn, scaled(TURN_TIMEOUT_MS), LOCK_POLL_MS)) return lock;
  throw new Error(`another process keeps ${home.path('lock')} locked (see ${home.path('logs')})`);
}

/**
 * Brings the home's stack up, unless it is. In the foreground this then supervises it, and returns
 * what went wrong when it stopped.
 */
export async function up(
  home: Home,
  { detach, ...wanted }: Wanted & { detach: boolean },
  listener: UpListener,
): Promise<string[]> {
  const host = process.env.OFFSHOOT_HOST?.trim();
  if (host && host !== LOOPBACK) {
    throw new Error(`a local stack listens on ${LOOPBACK} only: unset OFFSHOOT_HOST`);
  }
  home.prepare();
  const lock = await takeTurn(home, () => {
    const run = readRun(home);
    return run?.phase === 'running' && isAlive(run.supervisor);
  });
  if (lock === null) {
    listener.ready(await describeRunning(home, wanted), true);
    return [];
  }
  const earlier = readSettings(home);
  checkNodeCount(earlier, wanted);
  chooseStore(home, earlier, wanted.store);
  requireSetUp();
  const ready = (summary: StackSummary) => listener.ready(summary, false);
  if (!detach) return supervise(home, wanted, { report: listener.report, ready });
  ready(await startDetached(home, wanted, lock, listener.report));
  return [];
}

function describeRunning(home: Home, wanted: Wanted): Promise<StackSummary> {
  const settings = readSettings(home);
  if (!settings) throw new Error(`${home.settingsFile} is missing, but its stack still runs`);
  chooseStore(home, settings, wanted.store);
  const actual = { ...settings, port: settings.ports.gateway, proxyPort: settings.ports.proxy };
  for (const name of ['nodes', 'replicas', 'port', 'proxyPort'] as const) {
    if (wanted[name] === undefined || wanted[name] === actual[name]) continue;
    const flag = `--${name.replace('Port', '-port')} ${actual[name] ?? 'unset'}`;
    throw new Error(`the stack is already up with ${flag}: run \`offshoot down\` first`);
  }
  return untilUsable(home, settings);
}

/** Hands the lock to a supervisor in a session of its own, and follows it until it is ready. */
async function startDetached(home: Home, wanted: Wanted, lock: number, report: Report) {
  const log = new LogFile(home.logFile('supervisor'));
  const output = log.openForAppend();
  const child = spawn(process.execPath, [findBundle('cli'), 'supervise', JSON.stringify(wanted)], {
    cwd: home.dir,
    env: { ...inheritedEnvironment(process.env), OFFSHOOT_HOME: home.dir },
    detached: true,
    stdio: ['ignore', output, output, 'ipc', lock],
  });
  closeSync(output);
  closeSync(lock);
  let interruption: NodeJS.Signals | undefined;
  const interrupt = (signal: NodeJS.Signals) => child.kill((interruption = signal));
  process.on('SIGINT', interrupt).on('SIGTERM', interrupt);
  try {
    return await new Promise<StackSummary>((resolve, reject) => {
      let failure = `the supervisor ended unexpectedly (see ${log.path})`;
      child.on('message', (news: News) => {
        if ('report' in news) report(news.report);
        else if ('failed' in news) failure = news.failed;
        else if (!interruption) resolve(news.ready);
      });
      child.on('error', reject);
      child.on('close', () =>
        reject(new Error(interruption ? 'the start was interrupted' : failure)),
      );
    });
  } finally {
    process.off('SIGINT', interrupt).off('SIGTERM', interrupt);
    if (child.connected) child.disconnect();
    child.unref();
  }
}

/** The other half of `startDetached`. This process holds the lock through a descriptor. */
export async function superviseDetached(home: Home, wanted: Wanted): Promise<void> {
  // Once `up` has returned nobody listens, and the log has it all.
  const tell = (news: News) =>
    new Promise<void>((done) => {
      if (!process.connected || !process.send) return done();
      process.send(news, undefined, {}, () => done());
    });
  try {
    await supervise(home, wanted, {
      report: (report) => void tell({ report }),
      ready: (ready) => void tell({ ready }),
    });
  } catch (error) {
    await tell({ failed: (error as Error).message });
  }
}

/** Stops the home's stack, and returns once all of it is gone. */
export async function down(
  home: Home,
  report: Report,
): Promise<{ wasUp: boolean; problems: string[] }> {
  if (!existsSync(home.path('lock'))) return { wasUp: false, problems: [] };
  let asked: ProcessIdentity | undefined;
  const lock = await takeTurn(home, () => {
    const run = readRun(home);
    if (!run || !isAlive(run.supervisor)) return false;
    // Another supervisor can only have come from an `up` that followed our stop.
    if (asked) return !isAlive(asked);
    asked = run.supervisor;
    report('stopping: running sandboxes are paused first');
    signalProcess(asked, 'SIGTERM');
    return false;
  });
  if (lock === null) return { wasUp: true, problems: [] };
  const run = readRun(home);
  const problems = asked && run?.supervisor.pid === asked.pid ? run.problems : [];
  // From here this process is the supervisor, and a stop that has begun must finish.
  stopRequests();
  const late = await stopLeftovers(home, report);
  closeSync(lock);
  await waitUntil(() => !asked || !isAlive(asked), scaled(STOP_TIMEOUT_MS.servers));
  return { wasUp: asked !== undefined || late !== null, problems: [...problems, ...(late ?? [])] };
}
