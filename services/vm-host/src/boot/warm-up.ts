import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError, randomId, type CommandExit, type Image } from '@offshoot/contracts';
import { isGuestError } from '@offshoot/guest-client';
import type { Machine } from '../machine/machine';

const WARM_UP_MS = 60_000;
/** With no ready check, a start command gets this long to show that it cannot run. */
const START_GRACE_MS = 1000;
const READY_POLL_MS = 100;
const OUTPUT_BYTES = 8192;

type Program = { argv: string[] } | { script: string };

const NO_OPS: Program[] = [{ script: '/bin/true' }, { argv: ['bash', '-c', 'true'] }];

const failed = (what: string, output: string) =>
  new OffshootError('build_failed', output.trim() ? `${what}:\n${output.trimEnd()}` : what);

const ending = ({ outcome, exitCode, signal }: CommandExit) =>
  ({
    exited: `exited with ${exitCode}`,
    signalled: `was ended by ${signal}`,
    timeout: 'timed out',
    out_of_memory: 'ran out of memory',
    sandbox_lost: 'was lost',
  })[outcome];

/** Starts a program as the image's user, and waits up to `waitMs` for its end. */
async function start({ guest }: Machine, program: Program, waitMs: number, timeoutMs?: number) {
  const id = randomId();
  const command = { id, ...program, stdin: 'closed', timeoutMs, maxBytes: 0 } as const;
  try {
    const { exit } = await guest.call('command.start', { ...command, waitMs });
    return { id, exit };
  } catch (cause) {
    if (!isGuestError(cause, 'invalid_argument', 'not_found', 'permission_denied')) throw cause;
    throw new OffshootError(
      'invalid_image',
      `the image cannot run a command: ${(cause as Error).message}`,
    );
  }
}

/** Runs a program to its end, whatever that is. */
function runToEnd(machine: Machine, program: Program, limitMs = WARM_UP_MS) {
  const timeoutMs = Math.max(1, Math.round(limitMs * machine.host.timeoutScale));
  return start(machine, program, 2 * timeoutMs + WARM_UP_MS, timeoutMs);
}

/**
 * Does what first commands do: it reads the shells, faults pages in, and has an emulator translate
 * code. An image with no shell still takes the agent's path.
 */
export async function rehearse(machine: Machine): Promise<void> {
  for (const program of NO_OPS) {
    // A shell or a default user that the image lacks is an error for the commands that rely on it, not here.
    await runToEnd(machine, program).catch((error: unknown) => {
      if (!(error instanceof OffshootError)) throw error;
    });
  }
}

/** How a command stands, and the end of each of its streams. */
async function inspect({ guest }: Machine, id: string) {
  const read = (stdoutOffset: number, stderrOffset: number, maxBytes: number) =>
    guest.call('command.read', {
      id,
      stdoutOffset,
      stderrOffset,
      maxBytes,
      waitMs: 0,
      until: 'output',
    });
  const { stdout, stderr, exit } = await read(0, 0, 0);
  const from = ({ total }: { total: number }) => Math.max(0, total - OUTPUT_BYTES);
  const { payload } = await read(from(stdout), from(stderr), OUTPUT_BYTES);
  return { exit, output: payload.toString() };
}

/** Returns what it has written. Exit code 0 is no failure, since a server may put itself aside. */
async function checkStarted(machine: Machine, id: string | undefined): Promise<string> {
  if (id === undefined) return '';
  const { exit, output } = await inspect(machine, id);
  if (exit && exit.exitCode !== 0) throw failed(`the start command ${ending(exit)}`, output);
  return output;
}

async function awaitReady(machine: Machine, ready: NonNullable<Image['ready']>, startId?: string) {
  const { timeoutScale } = machine.host;
  const beganMs = performance.now();
  const leftMs = () => ready.timeoutMs - (performance.now() - beganMs) / timeoutScale;
  for (;;) {
    const { id, exit } = await runToEnd(machine, { argv: ready.argv }, leftMs());
    const started = await checkStarted(machine, startId);
    if (exit?.exitCode === 0) return started;
    if (leftMs() <= READY_POLL_MS) {
      const last = exit ? `; it last ${ending(exit)}` : '';
      const what = `the ready check did not pass in ${ready.timeoutMs / 1000} s${last}`;
      throw failed(what, started + (await inspect(machine, id)).output);
    }
    await sleep(READY_POLL_MS);
  }
}

/** Brings a booted guest to the state that its sandboxes begin in. Returns the start command's output. */
export async function warmUp(machine: Machine, image: Image): Promise<string> {
  const { guest, host } = machine;
  await rehearse(machine);
  for (const argv of image.warmUp) await runToEnd(machine, { argv });
  const graceMs = image.ready ? 0 : Math.round(START_GRACE_MS * host.timeoutScale);
  const started = image.start ? await start(machine, { argv: image.start }, graceMs) : undefined;
  const output = await (image.ready
    ? awaitReady(machine, image.ready, started?.id)
    : checkStarted(machine, started?.id));
  // Or every clone would write the same dirty pages to a disk layer of its own.
  await guest.call('sync', {}, { deadlineMs: WARM_UP_MS * host.timeoutScale });
  return output;
}
