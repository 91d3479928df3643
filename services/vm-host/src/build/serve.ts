import type { Bus } from '@offshoot/bus';
import {
  builderCalls,
  type BlobRef,
  type Bootable,
  type Call,
  type LayerRef,
} from '@offshoot/contracts';
import type { GuestClient } from '@offshoot/guest-client';
import type { Logger } from '@offshoot/telemetry';
import type { Express } from 'express';
import type { z } from 'zod';
import { entryAt } from '../guest/entry-at';
import { readOutput } from '../guest/tool';
import type { Machine } from '../machine/machine';
import { BuildGuests } from './build-guests';
import { commit } from './commit';
import { serveBuildFiles } from './file-routes';

/** In memory, and emptied after each step, so that no layer holds it. */
const SCRIPT_PATH = '/dev/shm/offshoot-step';
const LIST_PAGE = 1000;

export interface BuildParts {
  bus: Bus;
  app: Express;
  clusterToken: string;
  log: Logger;
  nodeId: string;
  /** Boots a guest that is no sandbox, after the node has admitted it. The caller destroys it. */
  boot(bootable: Bootable): Promise<Machine>;
  /** Compresses a finished local layer and stores it as a blob. */
  publish(layer: LayerRef): Promise<BlobRef>;
}

async function argvOf(guest: GuestClient, program: { argv: string[] } | { script: string }) {
  if ('argv' in program) return program.argv;
  const file = { path: SCRIPT_PATH, truncate: true, mode: 0o755 };
  await guest.call('file.write', file, { payload: Buffer.from(program.script) });
  return [SCRIPT_PATH];
}

/** Lets image-cache run the steps of builds on this node. `close` destroys their guests. */
export function serveBuilds(parts: BuildParts): { close(): Promise<void> } {
  const { bus, nodeId } = parts;
  const guests = new BuildGuests((bootable) => parts.boot(bootable), parts.log);

  const calls = builderCalls;

  bus.serveAction(calls.open, (r) => guests.open(r.guestId, r.bootable), nodeId);
  bus.serveAction(calls.close, ({ guestId }) => guests.close(guestId), nodeId);
  bus.serveAction(calls.renew, ({ guestId }) => guests.renew(guestId), nodeId);

  /** Serves a call that works in one guest. */
  function serve<Request extends z.ZodType<{ guestId: string }>, Result extends z.ZodType>(
    call: Call<Request, Result>,
    handle: (machine: Machine, request: z.output<Request>) => Promise<z.input<Result>>,
  ): void {
    bus.serve(call, (r) => guests.use(r.guestId, (machine) => handle(machine, r)), nodeId);
  }

  serve(calls.start, async ({ guest }, { commandId: id, program, env, user, cwd, timeoutMs }) => {
    // As under Docker, a step's folder is made if the image lacks it.
    await guest.call('file.mkdir', { path: cwd });
    const command = { id, argv: await argvOf(guest, program), env, user, cwd, timeoutMs };
    const options = { stdin: 'closed', lossless: true, waitMs: 0, maxBytes: 0 } as const;
    await guest.call('command.start', { ...command, ...options });
    return {};
  });
  serve(calls.read, async (machine, { commandId, stdoutOffset, stderrOffset }) => {
    const offsets = { stdoutOffset, stderrOffset };
    const { stdout, stderr, next, exit } = await readOutput(machine.guest, commandId, offsets);
    if (exit && exit.exitCode !== 0) await machine.diskErrors.requireNone();
    return {
      stdout: { data: stdout.toString('base64'), next: next.stdoutOffset },
      stderr: { data: stderr.toString('base64'), next: next.stderrOffset },
      exit,
    };
  });
  serve(calls.mkdir, ({ guest }, { path, user }) =>
    guest.call('file.mkdir', { path, user }).then(() => ({})),
  );
  serve(
    calls.stat,
    async ({ guest }, { path, follow }) =>
      (await entryAt(guest, { path, follow }))?.type ?? 'missing',
  );
  serve(calls.list, async ({ guest }, { path, after }) => {
    const page = await guest.call('file.list', { path, after, depth: 1, limit: LIST_PAGE });
    return { names: page.entries.map(({ name }) => name), next: page.next };
  });
  serve(calls.commit, (machine) => commit(machine, (layer) => parts.publish(layer)));
  serveBuildFiles(parts.app, parts.clusterToken, guests);

  return { close: () => guests.stop() };
}
