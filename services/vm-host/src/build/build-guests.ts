import { BUILD_LEASE_MS, OffshootError, type Bootable } from '@offshoot/contracts';
import { GuestError } from '@offshoot/guest-client';
import type { Logger } from '@offshoot/telemetry';
import { stopping } from '../failures';
import { ToolFailure } from '../guest/tool';
import type { Machine } from '../machine/machine';

const MAX_MESSAGE_LENGTH = 1000;

interface Held {
  booted: Promise<Machine>;
  lease?: NodeJS.Timeout;
}

const gone = () => new OffshootError('unavailable', "the build's guest is no longer on its node");

/** Tells what a step did wrong from what the platform did. */
async function blame(machine: Machine, error: unknown): Promise<unknown> {
  if (!(error instanceof GuestError || error instanceof ToolFailure)) return error;
  const code = error instanceof GuestError ? error.code : 'tool';
  if (code === 'closed') {
    const cause = await machine.explainExit();
    return new OffshootError('unavailable', `the build's guest stopped: ${cause}`);
  }
  await machine.diskErrors.requireNone();
  if (code === 'internal' || code === 'protocol') return error;
  const message = error.message.slice(0, MAX_MESSAGE_LENGTH);
  return new OffshootError(code === 'unresponsive' ? 'unavailable' : 'build_failed', message);
}

/** The guests that run builds on this node. Each lasts for as long as its builder renews it. */
export class BuildGuests {
  private readonly held = new Map<string, Held>();
  private readonly endings = new Set<Promise<void>>();
  private stopped = false;

  constructor(
    private readonly boot: (bootable: Bootable) => Promise<Machine>,
    private readonly log: Logger,
  ) {}

  async open(guestId: string, bootable: Bootable): Promise<void> {
    if (this.stopped) throw stopping();
    const held = this.held.get(guestId) ?? { booted: this.boot(bootable) };
    this.held.set(guestId, held);
    const { host } = await held.booted.catch((error: unknown) => {
      this.held.delete(guestId);
      throw error;
    });
    if (this.held.get(guestId) !== held) throw gone();
    held.lease ??= setTimeout(() => {
      this.log.warn({ guestId }, "a build's guest was abandoned");
      void this.close(guestId);
    }, BUILD_LEASE_MS * host.timeoutScale);
  }

  renew(guestId: string): void {
    this.held.get(guestId)?.lease?.refresh();
  }

  async use<T>(guestId: string, work: (machine: Machine) => Promise<T>): Promise<T> {
    const machine = await this.held.get(guestId)?.booted;
    if (!machine) throw gone();
    try {
      return await work(machine);
    } catch (error) {
      throw this.held.has(guestId) ? await blame(machine, error) : gone();
    }
  }

  /** Never fails. */
  async close(guestId: string): Promise<void> {
    const held = this.held.get(guestId);
    if (!held) return;
    this.held.delete(guestId);
    clearTimeout(held.lease);
    // A boot that failed has cleaned up, and has told its own caller.
    const ending = held.booted.then(
      (machine) => machine.destroy(),
      () => undefined,
    );
    this.endings.add(ending);
    await ending;
    this.endings.delete(ending);
  }

  async stop(): Promise<void> {
    this.stopped = true;
    await Promise.all([...[...this.held.keys()].map((id) => this.close(id)), ...this.endings]);
  }
}
