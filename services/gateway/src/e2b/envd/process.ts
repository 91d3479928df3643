import {
  environment,
  hasCode,
  MAX_CHUNK_BYTES,
  noSuch,
  OffshootError,
  type CommandExit,
} from '@offshoot/contracts';
import { LRUCache } from 'lru-cache';
import * as z from 'zod';
import type { Method, Rpc, Stream } from './connect';

const MAX_TIMEOUT_MS = 365 * 24 * 3600_000;
/** It differs in each fork, so each command is given it. */
const ID_VARIABLE = 'E2B_SANDBOX_ID';

const pty = z.strictObject({ size: z.strictObject({ cols: z.int(), rows: z.int() }) });
const selector = z.strictObject({ pid: z.int().optional(), tag: z.string().optional() });
type Selector = z.output<typeof selector>;
const selected = { process: selector };

interface Followed {
  commandId: string;
  pid: number | null;
  pty: boolean;
  /** Output before these is not sent. */
  stdoutBytes: number;
  stderrBytes: number;
}

function endOf({ outcome, exitCode, signal }: CommandExit) {
  const how = exitCode === null ? `signal: ${signal}` : `exit status ${exitCode}`;
  const status = outcome === 'out_of_memory' ? `${how} (out of memory)` : how;
  const error = exitCode === 0 ? undefined : status;
  return { exitCode: exitCode ?? -1, exited: exitCode !== null, status, error };
}

async function* follow({ call, id, waitMs }: Rpc, command: Followed): Stream {
  const { commandId, pid } = command;
  yield { event: { start: { pid: pid ?? (await pidOf({ call, id }, commandId)) } } };
  const at = { stdout: command.stdoutBytes, stderr: command.stderrBytes };
  for (;;) {
    const offsets = { stdoutOffset: at.stdout, stderrOffset: at.stderr };
    const page = await call('command.read', { id, commandId, waitMs, ...offsets });
    for (const name of ['stdout', 'stderr'] as const) {
      const { data, offset, next } = page[name];
      if (offset > at[name]) {
        const message = `${offset - at[name]} bytes of ${name} were dropped, since it was read too slowly`;
        throw new OffshootError('corrupt', message);
      }
      if (data !== '') yield { event: { data: { [command.pty ? 'pty' : name]: data } } };
      at[name] = next;
    }
    if (page.done && page.exit) {
      if (page.exit.outcome === 'timeout') return true;
      return void (yield { event: { end: endOf(page.exit) } });
    }
    if (page.stdout.data === '' && page.stderr.data === '') yield { event: { keepalive: {} } };
  }
}

/** A command that came during a capture has no process until that has ended. */
async function pidOf({ call, id }: Pick<Rpc, 'call' | 'id'>, commandId: string): Promise<number> {
  for (;;) {
    const { exit } = await call('command.read', {
      id,
      commandId,
      maxBytes: 0,
      waitMs: 20,
      until: 'end',
    });
    const { commands } = await call('command.list', { id });
    const pid = commands.find((each) => each.commandId === commandId)?.pid;
    if (pid) return pid;
    if (exit) throw new OffshootError('wrong_state', 'the command was ended before it began');
  }
}

/** Running commands are listed first. */
async function find({ call, id }: Rpc, { pid, tag }: Selector, mayHaveEnded = false) {
  const { commands } = await call('command.list', { id });
  const found = commands.find((each) => (pid === undefined ? each.tag === tag : each.pid === pid));
  if (found && (mayHaveEnded || found.exit === null)) return found;
  throw noSuch('process', pid ?? tag ?? null);
}

export function processMethods(): Record<string, Method> {
  /** By `SANDBOX PID`, so that a keystroke costs one call. */
  const commandIds = new LRUCache<string, string>({ max: 100_000, ttl: 60_000 });

  async function onCommand(
    rpc: Rpc,
    process: Selector,
    work: (commandId: string) => Promise<unknown>,
  ) {
    const key = `${rpc.id} ${process.pid}`;
    const known = commandIds.get(key);
    try {
      if (known !== undefined) return await work(known).then(() => ({}));
    } catch (error) {
      if (!hasCode(error, 'not_found', 'wrong_state')) throw error;
    }
    commandIds.delete(key);
    const { commandId } = await find(rpc, process);
    await work(commandId);
    if (process.pid !== undefined) commandIds.set(key, commandId);
    return {};
  }

  return {
    Start: {
      async *stream(rpc) {
        const { call, id, user, timeoutMs } = rpc;
        const { process, stdin, tag, ...terminal } = rpc.message(
          z.strictObject({
            process: z.strictObject({
              cmd: z.string(),
              args: z.array(z.string()).default([]),
              envs: environment.optional(),
              cwd: z.string().optional(),
            }),
            pty: pty.optional(),
            tag: z.string().optional(),
            stdin: z.boolean().default(true),
          }),
        );
        const size = terminal.pty?.size;
        const started = await call('command.start', {
          id,
          user,
          tag,
          argv: [process.cmd, ...process.args],
          cwd: process.cwd || undefined,
          env: { [ID_VARIABLE]: id, ...process.envs },
          pty: size,
          openStdin: stdin || !!size,
          timeoutMs: timeoutMs && Math.min(timeoutMs, MAX_TIMEOUT_MS),
        });
        commandIds.delete(`${id} ${started.pid}`);
        return yield* follow(rpc, { ...started, pty: !!size, stdoutBytes: 0, stderrBytes: 0 });
      },
    },

    Connect: {
      async *stream(rpc) {
        const { process } = rpc.message(z.strictObject(selected));
        return yield* follow(rpc, await find(rpc, process, true));
      },
    },

    async List({ call, id }) {
      const { commands } = await call('command.list', { id });
      const processes = commands
        .filter(({ pid, exit }) => pid !== null && exit === null)
        .map(({ pid, tag, argv: [cmd, ...args], env: { [ID_VARIABLE]: ours, ...envs }, cwd }) => ({
          pid,
          tag: tag ?? undefined,
          config: { cmd, args, envs, cwd },
        }));
      return { processes };
    },

    async SendInput(rpc) {
      const data = z.base64().optional();
      const { process, input } = rpc.message(
        z.strictObject({
          ...selected,
          input: z.strictObject({ stdin: data, pty: data }).default({}),
        }),
      );
      let rest = Buffer.from(input.stdin ?? input.pty ?? '', 'base64');
      return onCommand(rpc, process, async (commandId) => {
        do {
          const piece = rest.subarray(0, MAX_CHUNK_BYTES).toString('base64');
          const request = { id: rpc.id, commandId, data: piece, encoding: 'base64' } as const;
          const { acceptedBytes } = await rpc.call('command.write', request);
          if (piece !== '' && acceptedBytes === 0) {
            throw new OffshootError(
              'limit_exceeded',
              `the process has stopped reading, with ${rest.length} bytes left`,
            );
          }
          rest = rest.subarray(acceptedBytes);
        } while (rest.length > 0);
      });
    },

    async CloseStdin(rpc) {
      const { commandId } = await find(rpc, rpc.message(z.strictObject(selected)).process);
      await rpc.call('command.write', { id: rpc.id, commandId, close: true });
      return {};
    },

    async Update(rpc) {
      const request = rpc.message(z.strictObject({ ...selected, pty }));
      const { commandId } = await find(rpc, request.process);
      return rpc.call('command.resize', { id: rpc.id, commandId, ...request.pty.size });
    },

    async SendSignal(rpc) {
      const request = rpc.message(
        z.strictObject({ ...selected, signal: z.enum(['SIGNAL_SIGKILL', 'SIGNAL_SIGTERM']) }),
      );
      const { commandId } = await find(rpc, request.process);
      const signal = request.signal === 'SIGNAL_SIGKILL' ? 'SIGKILL' : 'SIGTERM';
      return rpc.call('command.signal', { id: rpc.id, commandId, signal, tree: false });
    },
  };
}
