import type { ChildProcess } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import type { Shape } from '@offshoot/contracts';
import type { GuestClient } from '@offshoot/guest-client';
import { TIMEOUT_SCALE } from '@offshoot/testing';

/** A snapshot as plain files. */
export interface PlainFiles {
  shape: Shape;
  disk: string;
  memory: string;
}

/** A VMM with no jail, no blockd and no service, spawned and made as ready as it can be. */
export interface BareVm {
  agent: GuestClient;
  /** Loads the state, and lets the guest run. */
  restore(deviceState: Buffer): Promise<void>;
  /** Stops the guest, writes its changed pages into its `captureInto` file, and lets it go on. */
  capture(): Promise<Buffer>;
  /** Stops the guest, has the VMM write and sync a whole snapshot there, and lets it go on. */
  saveWhole(): Promise<void>;
  end(): Promise<void>;
}

/** For `capture`, `captureInto` is a copy of the memory file. */
export type SpawnBare = (files: PlainFiles, captureInto?: string) => Promise<BareVm>;

/** A guest that has never run, on a plain disk. */
export interface BootFiles {
  shape: Shape;
  disk: string;
  kernel: string;
  initramfs: string;
  /** The kernel's command line, for a VMM whose machine does not fix it. */
  commandLine: string;
}

/** A VMM as bare as a `BareVm`, which has only to start its guest. */
export type SpawnBareBoot = (
  files: BootFiles,
) => Promise<Pick<BareVm, 'agent' | 'end'> & { boot(): Promise<void> }>;

/** The round trip that "answers" means: it sets the clock, and a clone's identity. */
export async function hello(
  { agent }: Pick<BareVm, 'agent'>,
  asClone: boolean,
  user = 'user',
): Promise<void> {
  const hex = (bytes: number) => randomBytes(bytes).toString('hex');
  const names = { sandboxId: hex(10), hostname: hex(10), machineId: hex(16) };
  // As a sandbox of `base` is given.
  const defaults = {
    env: { LANG: 'C.UTF-8', OFFSHOOT_SANDBOX_ID: names.sandboxId },
    user,
    cwd: '/home/user',
  };
  const identity = asClone ? { ...names, ...defaults, entropyHex: hex(32) } : undefined;
  await agent.call('hello', { identity }, { deadlineMs: 60_000 * TIMEOUT_SCALE });
}

export async function kill(child: ChildProcess, agent: GuestClient): Promise<void> {
  agent.close('the round is over');
  if (child.kill('SIGKILL')) await once(child, 'exit');
}
