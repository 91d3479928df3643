import type { Sandbox } from '@offshoot/contracts';
import { useEffect, useState } from 'preact/hooks';
import { call, messageOf, pagesOf, send } from '../shell/api';
import { delay } from '../shell/hooks';

const RETRY_MS = 2000;
/** However fast changes come, the page is drawn no more often than this. */
const DRAW_MS = 200;
/** The gateway sends a line every few seconds, so this much silence means a dead connection. */
const SILENCE_MS = 30_000;
/** A deleted sandbox stays for a while, so that an older copy of it cannot bring it back. */
const DELETED_KEPT = 20_000;

/** Every sandbox of the project, kept up to date from its events. */
export class Fleet {
  readonly sandboxes = new Map<string, Sandbox>();
  /** Rises with each drawing. */
  version = 0;
  isListed = false;
  outage: string | undefined;
  private readonly deleted = new Map<string, Sandbox>();
  private readonly listeners = new Set<() => void>();
  private timer: number | undefined;

  find(id: string): Sandbox | undefined {
    return this.sandboxes.get(id) ?? this.deleted.get(id);
  }

  /** Copies may come in any order. */
  enter(...copies: Sandbox[]): void {
    for (const sandbox of copies) {
      if (sandbox.sequence <= (this.find(sandbox.id)?.sequence ?? -1)) continue;
      const [to, from] =
        sandbox.state === 'deleted'
          ? [this.deleted, this.sandboxes]
          : [this.sandboxes, this.deleted];
      from.delete(sandbox.id);
      to.set(sandbox.id, sandbox);
      const [oldest] = this.deleted.keys();
      if (oldest && this.deleted.size > DELETED_KEPT) this.deleted.delete(oldest);
      this.changed();
    }
  }

  listen(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  /** Events that are missed are not sent again, so each connection begins with a whole list. */
  async follow(signal: AbortSignal): Promise<void> {
    while (!signal.aborted) {
      const broken = new AbortController();
      const either = AbortSignal.any([signal, broken.signal]);
      try {
        const { body } = await send('events', { signal: either });
        this.outage = undefined;
        await Promise.all([this.hear(body, broken), this.list(either)]);
      } catch (error) {
        this.outage = messageOf(error);
        this.changed();
      }
      broken.abort();
      await delay(RETRY_MS, signal);
    }
  }

  private async list(signal: AbortSignal): Promise<void> {
    const unseen = new Set(this.sandboxes.keys());
    const ask = (after?: string) => call('sandbox.list', { newestFirst: true, after }, signal);
    for await (const { sandboxes } of pagesOf(ask)) {
      this.enter(...sandboxes);
      for (const { id } of sandboxes) unseen.delete(id);
    }
    for (const id of unseen) this.sandboxes.delete(id);
    this.isListed = true;
    this.changed();
  }

  private async hear(body: Response['body'], broken: AbortController): Promise<never> {
    const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ''; ;) {
      const silence = setTimeout(() => broken.abort(), SILENCE_MS);
      const chunk = await reader?.read().catch(() => undefined);
      clearTimeout(silence);
      if (chunk?.value === undefined) throw new Error('the connection to the gateway broke');
      const lines = (rest + chunk.value).split('\n');
      rest = lines.pop() ?? '';
      for (const line of lines)
        if (line) this.enter((JSON.parse(line) as { sandbox: Sandbox }).sandbox);
    }
  }

  private changed(): void {
    this.timer ??= window.setTimeout(() => {
      this.timer = undefined;
      this.version++;
      for (const listener of this.listeners) listener();
    }, DRAW_MS);
  }
}

/** Draws the component anew when the fleet changes, and gives its version. */
export function useFleet(fleet: Fleet): number {
  const [, draw] = useState(0);
  useEffect(() => {
    draw(fleet.version);
    return fleet.listen(() => draw(fleet.version));
  }, [fleet]);
  return fleet.version;
}

export const stateOf = ({ state, parked }: Sandbox) => (parked ? 'parked' : state);
