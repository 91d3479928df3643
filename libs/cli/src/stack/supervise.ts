import { once } from 'node:events';
import { connect, OffshootError, type NodeStatus } from '@offshoot/sdk';
import { scaled, waitUntil } from '../time-scale';
import type { Home } from './home';
import { LogFile } from './log-file';
import { nodeIds, nodePartName, planStack } from './plan';
import { bootId } from './process-identity';
import { readRun } from './run-record';
import { gatewayUrl, readSettings, settle, type StackSettings, type Wanted } from './settings';
import { Stack, START_TIMEOUT_MS, type Report } from './stack';

const PROBE_INTERVAL_MS = 100;

/** A stack that takes calls. */
export interface StackSummary {
  url: string;
  home: string;
  nodes: NodeStatus[];
}

/** Waits until the gateway answers, and each node's present process can take a sandbox. */
export async function untilUsable(
  home: Home,
  settings: StackSettings,
  signal?: AbortSignal,
): Promise<StackSummary> {
  const url = gatewayUrl(settings);
  const client = await connect({ url, apiKey: settings.apiKey, retryForMs: 0 });
  const deadlineMs = scaled(START_TIMEOUT_MS);
  const options = { signal: AbortSignal.timeout(deadlineMs) };
  let nodes: NodeStatus[] = [];
  let obstacle = 'the gateway does not answer';
  const isUsable = async () => {
    signal?.throwIfAborted();
    const run = readRun(home);
    const failed = run?.processes.find(({ state }) => state === 'failed');
    if (failed) {
      throw new Error(`${failed.name} cannot run: see ${home.logFile(failed.name)}`);
    }
    if (run?.phase === 'stopping' || run?.phase === 'stopped') {
      throw new Error('the stack was stopped meanwhile');
    }
    try {
      ({ nodes } = await client.call('node.list', {}, options));
      await client.call('template.list', { limit: 1 }, options);
    } catch (error) {
      if (error instanceof OffshootError) {
        if (!error.retryable) throw error;
        obstacle = error.message;
      }
      return false;
    }
    const absent = nodeIds(settings).filter((id) => {
      const pid = run?.processes.find(({ name }) => name === nodePartName(id))?.identity?.pid;
      return !nodes.some((node) => node.id === id && node.state === 'ready' && node.pid === pid);
    });
    obstacle = `the scheduler has not heard from ${absent.join(', ')}`;
    return absent.length === 0;
  };
  try {
    if (await waitUntil(isUsable, deadlineMs, PROBE_INTERVAL_MS)) {
      return { url, home: home.dir, nodes };
    }
    throw new Error(`the stack is not usable: ${obstacle} (see ${home.path('logs')})`);
  } finally {
    await client.close();
  }
}

/** Stops what a killed supervisor left. Null if it left nothing in this boot. Needs the home's lock. */
export async function stopLeftovers(home: Home, report: Report): Promise<string[] | null> {
  const leftovers =
    readRun(home)?.processes.filter(({ identity }) => identity?.bootId === bootId()) ?? [];
  if (leftovers.length === 0) return null;
  const settings = readSettings(home);
  if (!settings) throw new Error(`${home.settingsFile} is missing, but its stack still runs`);
  report('the supervisor is gone: stopping the processes that it left');
  return new Stack(home, planStack(home, settings, process.env), report).stopLeftovers(leftovers);
}

/** Aborts on the signals that ask a program to end, and keeps them from ending it. */
export function stopRequests(): AbortSignal {
  const stop = new AbortController();
  for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP']) {
    process.on(name, () => stop.abort(new Error('the start was interrupted')));
  }
  return stop.signal;
}

/**
 * Runs a home's stack until this process is asked to end. Needs the home's lock. Throws if the
 * stack does not start, and returns what went wrong in the stop.
 */
export async function supervise(
  home: Home,
  wanted: Wanted,
  listener: { report: Report; ready(summary: StackSummary): void },
): Promise<string[]> {
  const signal = stopRequests();
  const log = new LogFile(home.logFile('supervisor'));
  const record = (msg: string) => {
    try {
      log.append(JSON.stringify({ time: new Date().toISOString(), msg }));
    } catch {
      // A full disk must not end the supervision.
    }
  };
  const report = (message: string) => {
    record(message);
    listener.report(message);
  };
  for (const problem of (await stopLeftovers(home, report)) ?? []) report(problem);
  signal.throwIfAborted();

  const settings = await settle(home, wanted, report);
  const stack = new Stack(home, planStack(home, settings, process.env), report);
  report(`starting the stack in ${home.dir}`);
  try {
    await stack.start(signal);
    const summary = await untilUsable(home, settings, signal);
    stack.markRunning();
    record('the stack is up');
    listener.ready(summary);
  } catch (error) {
    record((error as Error).message);
    for (const problem of await stack.stop()) record(problem);
    throw error;
  }
  // Signal handlers alone do not keep a process alive, and every child may have failed.
  const keepAlive = setInterval(() => undefined, 3600_000);
  if (!signal.aborted) await once(signal, 'abort');
  report('stopping: running sandboxes are paused first');
  const problems = await stack.stop();
  clearInterval(keepAlive);
  problems.forEach(record);
  record('the stack is down');
  return problems;
}
