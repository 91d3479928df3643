import { setTimeout as sleep } from 'node:timers/promises';
import {
  commandIdOf,
  MAX_OUTPUT_BYTES,
  MAX_WAIT_MS,
  OffshootError,
  type Caller,
  type CommandExit,
  type ExecResult,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import { GuestError, type GuestClient } from '@offshoot/guest-client';
import { isBlockdAway } from '../failures';
import type { DiskErrors } from '../machine/disk-errors';
import type { GuestOperations } from './operations';
import { headAsText, page, splitOutput } from './output';

const MIN_POLL_MS = 1000;

type CommandRequest = ParsedRequestOf<'sandbox.exec'> | ParsedRequestOf<'command.start'>;

function describe(request: CommandRequest, caller: Caller) {
  const { argv, script, env, cwd, user, timeoutMs, pty, shell, stdin, stdinEncoding } = request;
  return {
    command: { id: commandIdOf(caller), argv, script, env, cwd, user, timeoutMs, pty, shell },
    payload: Buffer.from(stdin ?? '', stdinEncoding),
  };
}

/** What stands in for the result of a command that failed while the platform failed its disk. */
async function platformFault(diskErrors: DiskErrors, id: string, exit: CommandExit | null) {
  if (!exit || exit.exitCode === 0) return undefined;
  const fault = await diskErrors.find(id).catch((error: unknown) => {
    // The guest may have met blockd's end before the node did, and is about to be lost.
    if (isBlockdAway(error)) throw new GuestError('closed', error.message);
    // A pause or a delete may have closed the disk since the command ended, and its result stands.
    return undefined;
  });
  if (!fault) return undefined;
  const message = `command ${id} failed, perhaps through no fault of its own: ${fault.message}`;
  // A repeat would only find the same command.
  return new OffshootError(fault.code, message, { retryable: false });
}

/** The guest keeps the command and its output, so calling this again reattaches. */
async function exec(
  guest: GuestClient,
  request: CommandRequest,
  caller: Caller,
  diskErrors: DiskErrors,
): Promise<ExecResult> {
  const { command, payload } = describe(request, caller);
  diskErrors.commandStarts(command.id);
  const wait = { maxBytes: MAX_OUTPUT_BYTES, waitMs: MAX_WAIT_MS };
  const fromStart = { id: command.id, stdoutOffset: 0, stderrOffset: 0, until: 'end' } as const;
  let reply = await guest.call(
    'command.start',
    { ...command, ...wait, stdin: 'closed' },
    { payload },
  );
  while (!reply.exit) {
    const askedMs = performance.now();
    reply = await guest.call('command.read', { ...fromStart, ...wait });
    // A hostile guest can answer a long poll at once, and must not make us spin.
    if (!reply.exit && performance.now() - askedMs < MIN_POLL_MS) await sleep(MIN_POLL_MS);
  }
  const fault = await platformFault(diskErrors, command.id, reply.exit);
  if (fault) throw fault;

  const bytes = splitOutput(reply);
  const stdout = headAsText(bytes.stdout, reply.stdout.total);
  const stderr = headAsText(bytes.stderr, reply.stderr.total);
  return {
    commandId: command.id,
    ...reply.exit,
    stdout: stdout.text,
    stderr: stderr.text,
    truncated: stdout.cut || stderr.cut,
    stdoutBytes: reply.stdout.total,
    stderrBytes: reply.stderr.total,
    cause: null,
  };
}

export const commandOperations = {
  'sandbox.exec': exec,

  async 'command.start'(guest, request, caller, diskErrors) {
    const { command, payload } = describe(request, caller);
    diskErrors.commandStarts(command.id);
    const stdin = request.openStdin ? 'open' : 'closed';
    const { lossless, tag } = request;
    const options = { stdin, lossless, tag, waitMs: 0, maxBytes: 0 } as const;
    const { pid } = await guest.call('command.start', { ...command, ...options }, { payload });
    return { commandId: command.id, pid };
  },

  async 'command.read'(guest, { id, commandId, ...position }, _caller, diskErrors) {
    const reply = await guest.call('command.read', { id: commandId, ...position });
    const bytes = splitOutput(reply);
    const stdout = page(bytes.stdout, reply.stdout);
    const stderr = page(bytes.stderr, reply.stderr);
    const atEnd = [stdout, stderr].every(({ next, totalBytes }) => next >= totalBytes);
    const fault = await platformFault(diskErrors, commandId, reply.exit);
    // Its output can still be read. The fault comes last, in place of its exit.
    if (fault && reply.payload.length === 0) throw fault;
    const exit = fault ? null : reply.exit;
    return { stdout, stderr, exit, done: exit !== null && atEnd };
  },

  async 'command.write'(guest, { commandId, data, encoding, offset, close, waitMs }, caller) {
    const reply = await guest.call(
      'command.write',
      { id: commandId, offset, close, waitMs },
      { payload: Buffer.from(data, encoding), key: caller.operationId },
    );
    return { acceptedBytes: reply.accepted, offset: reply.offset };
  },

  async 'command.signal'(guest, { commandId, signal, tree }, caller) {
    await guest.call(
      'command.signal',
      { id: commandId, signal, tree },
      { key: caller.operationId },
    );
    return {};
  },

  async 'command.resize'(guest, { commandId, cols, rows }) {
    await guest.call('command.resize', { id: commandId, cols, rows });
    return {};
  },

  async 'command.list'(guest) {
    const { commands } = await guest.call('command.list', {});
    return {
      commands: commands.map(({ id, ...command }) => ({ commandId: id, ...command })),
    };
  },

  async 'shell.list'(guest) {
    return { shells: (await guest.call('shell.list', {})).shells };
  },

  async 'shell.close'(guest, { name }, caller) {
    await guest.call('shell.close', { name }, { key: caller.operationId });
    return {};
  },
} satisfies Partial<GuestOperations>;
