import type { Readable } from 'node:stream';
import { hasCode, type Client } from '@offshoot/sdk';
import type { Entry, Tree } from './tree';

/** A sandbox's files, through its agent: no program in the guest is needed. */
export class GuestTree implements Tree {
  readonly guardsLinks = false;
  private readonly options;

  constructor(
    private readonly client: Client,
    private readonly guest: { id: string; user?: string },
    signal: AbortSignal,
  ) {
    this.options = { signal };
  }

  async stat(path: string, follow: boolean): Promise<Entry | null> {
    try {
      return await this.client.call('file.stat', { ...this.guest, path, follow }, this.options);
    } catch (error) {
      if (hasCode(error, 'not_found')) return null;
      throw error;
    }
  }

  async *list(path: string): AsyncIterable<Entry> {
    let after: string | undefined;
    do {
      const page = await this.client.call(
        'file.list',
        { ...this.guest, path, after },
        this.options,
      );
      yield* page.entries;
      after = page.next ?? undefined;
    } while (after !== undefined);
  }

  read(path: string): Promise<Readable> {
    return this.client.download({ ...this.guest, path }, this.options);
  }

  async write(path: string, { mode }: Entry, content: Readable): Promise<void> {
    await this.client.upload({ ...this.guest, path, mode }, content, this.options);
  }

  async link(path: string, target: string): Promise<void> {
    const file = { ...this.guest, path };
    const present = await this.stat(path, false);
    if (present?.type === 'directory') throw new Error(`${path} is in the way: it is a folder`);
    if (present) await this.client.call('file.remove', file, this.options);
    await this.client.call('file.symlink', { ...file, target }, this.options);
  }

  /** The agent writes as root, so even a read-only folder can have its mode from the start. */
  async makeFolder(path: string, mode: number): Promise<() => Promise<void>> {
    await this.client.call('file.mkdir', { ...this.guest, path, mode }, this.options);
    return () => Promise.resolve();
  }
}
