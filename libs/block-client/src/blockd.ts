import { mkdir } from 'node:fs/promises';
import { resolve } from 'node:path';
import type { BlobSupplier } from './blobs';
import { Connection } from './connection';
import { spawnDaemon, type DaemonProcess } from './daemon-process';
import { BlockdError } from './errors';
import { takeOver } from './ownership';
import type {
  BlobRange,
  BlockExport,
  ByteRange,
  CaptureTarget,
  ExportStats,
  FrontEnd,
  LayerInfo,
  ListedExport,
  Opening,
  ProcessSource,
} from './types';

/** The first that has vacant exports, marks, `prefetch` and `uncache`. */
const REVISION = 2;

export interface BlockdOptions {
  binary: string;
  /** Holds the socket and the mount. Reusing it clears what a killed blockd left there. */
  runDir: string;
  /** With `none` it needs no FUSE or ublk, and serves every call that takes no export. */
  frontEnd: FrontEnd | 'none';
  /** Without it, a layer named by `blobPath` is refused. */
  blobs?: BlobSupplier;
  /** Receives each line that blockd logs. */
  onLog?: (line: string) => void;
}

export interface LingeringOptions extends BlockdOptions {
  /** With no owner for this long, blockd ends. It does so at once if its folder is removed. */
  lingerMs: number;
  /** A blockd that answers nothing for this long is killed. */
  silenceMs: number;
}

async function prepare({ runDir, frontEnd, blobs }: BlockdOptions) {
  await mkdir(runDir, { recursive: true });
  // `clearNode` knows these names too.
  const socket = resolve(runDir, 'blockd.sock');
  const mountDir = resolve(runDir, 'exports');
  const args = ['--socket', socket, '--front-end', frontEnd, '--mount', mountDir];
  if (blobs) args.push('--blobs', resolve(blobs.dir));
  return { socket, mountDir, args };
}

/**
 * A running blockd. Paths are absolute, stacks list their lowest layer first, sizes are
 * multiples of 4096, and a file that a call creates must not exist yet.
 */
export class Blockd {
  readonly pid: number;
  /** Resolves with the cause when blockd ends. Calls then reject with `unavailable`. */
  readonly exited: Promise<string>;

  private constructor(
    readonly frontEnd: FrontEnd | 'none',
    /** With FUSE, the folder that holds every export's file. Unused with ublk. */
    readonly mountDir: string,
    private readonly daemon: DaemonProcess,
    private readonly connection: Connection,
    private readonly revision = REVISION,
  ) {
    this.pid = daemon.pid;
    this.exited = daemon.exited;
    void this.exited.then((cause) => connection.fail(cause));
  }

  /** Starts a blockd that ends with this process. */
  static async start(options: BlockdOptions): Promise<Blockd> {
    const { binary, frontEnd, blobs, onLog } = options;
    const { socket, mountDir, args } = await prepare(options);
    const daemon = await spawnDaemon(binary, args, onLog, blobs);
    try {
      return new Blockd(frontEnd, mountDir, daemon, await Connection.open(socket));
    } catch (cause) {
      await daemon.stop();
      throw new BlockdError('unavailable', `cannot connect to blockd at ${socket}`, { cause });
    }
  }

  /** Starts a blockd that outlives this process, for another to `adopt`. */
  static async startLingering(options: LingeringOptions): Promise<Blockd> {
    const { binary, frontEnd, lingerMs, onLog } = options;
    const { socket, mountDir, args } = await prepare(options);
    const child = await spawnDaemon(binary, [...args, '--linger-ms', `${lingerMs}`], onLog);
    try {
      const { daemon, connection } = await takeOver(socket, options, child.exited);
      return new Blockd(frontEnd, mountDir, daemon, connection);
    } catch (error) {
      await child.stop();
      throw error;
    }
  }

  /**
   * Becomes the owner of the blockd that lingers in `runDir`. From then on no request of an earlier
   * owner has any effect. Rejects, with the reason, if there is none that this client can use.
   */
  static async adopt(options: LingeringOptions): Promise<Blockd> {
    const { socket, mountDir } = await prepare(options);
    const { daemon, connection, revision } = await takeOver(socket, options);
    return new Blockd(options.frontEnd, mountDir, daemon, connection, revision);
  }

  /** Every export, with its layers. */
  async list(): Promise<ListedExport[]> {
    return (await this.connection.call<{ exports: ListedExport[] }>('list', {})).exports;
  }

  /** False for one that was adopted from a release that had none. */
  get hasVacancies(): boolean {
    return this.revision >= REVISION;
  }

  /** Makes an export that fails every request, until it is named as the `into` of an open. */
  openVacant(kind: ExportStats['kind'], sizeBytes: number): Promise<BlockExport> {
    return this.connection.call('openVacant', { memory: kind === 'memory', sizeBytes });
  }

  /** Exposes `layers` under a new writable layer, whose files appear with the first write. */
  openDisk(disk: Opening & { top: string }): Promise<BlockExport> {
    return this.connection.call('openDisk', disk);
  }

  /** Exposes `layers` read-only; none means zeros. Clones that share it share a page cache. */
  openMemory(memory: Opening): Promise<BlockExport> {
    return this.connection.call('openMemory', memory);
  }

  /** Removes an export and deletes its top and its unfinished layers. Safe to repeat. */
  async close(id: string): Promise<void> {
    await this.connection.call('close', { id });
  }

  /** Makes a disk's writes durable. Call it ahead of a capture to shorten the stall. */
  async flush(id: string): Promise<void> {
    await this.connection.call('flush', { id });
  }

  /**
   * Freezes a disk's top and sends later writes to `nextTop`, without touching storage.
   * Returns the frozen layer's path, to be passed to `finish`; or null, with no switch, when
   * nothing was written.
   */
  seal(id: string, nextTop: string): Promise<{ sealed: string | null }> {
    return this.connection.call('seal', { id, nextTop });
  }

  /** Completes a layer that `seal` froze, without syncing it. Safe to repeat and to retry. */
  finish(path: string): Promise<LayerInfo> {
    return this.connection.call('finish', { path });
  }

  /** Makes sealed layers, their sidecars and their folders durable. */
  async sync(paths: string[]): Promise<void> {
    await this.connection.call('sync', { paths });
  }

  /** Begins to bring ranges of a memory export into its page cache. */
  async prefetch(id: string, ranges: ByteRange[]): Promise<void> {
    if (this.revision >= REVISION) await this.connection.call('prefetch', { id, ranges });
  }

  /** Drops what is clean of layer files from the page cache. */
  async uncache(paths: string[]): Promise<void> {
    if (this.revision >= REVISION) await this.connection.call('uncache', { paths });
  }

  /** Swaps a contiguous run of a live disk's lower layers for their compaction. */
  async rebase(id: string, swap: { replace: string[]; with: string }): Promise<void> {
    await this.connection.call('rebase', { id, ...swap });
  }

  /** Merges layers into a new, unsynced one. `bottom` says that nothing will lie under it. */
  compact(merge: { layers: string[]; out: string; bottom: boolean }): Promise<LayerInfo> {
    return this.connection.call('compact', merge);
  }

  /** Saves the pages that a stopped process changed in its private mapping of an export. */
  captureProcess(source: ProcessSource & CaptureTarget): Promise<LayerInfo> {
    const marks = this.revision >= REVISION ? source.marks : undefined;
    return this.connection.call('captureProcess', { ...source, marks });
  }

  /** Saves the pages of a sparse or full memory file that differ from `base`. */
  captureFile(source: { path: string } & CaptureTarget): Promise<LayerInfo> {
    return this.connection.call('captureFile', source);
  }

  /** Seals and syncs what was flushed to a top that a crash left. Safe to repeat. */
  recover(path: string): Promise<LayerInfo> {
    return this.connection.call('recover', { path });
  }

  /** Makes an export appear at `path` in the mount namespace of `pid`, for `uid`. Root only. */
  async attach(target: { id: string; pid: number; path: string; uid: number }): Promise<void> {
    await this.connection.call('attach', target);
  }

  /** What has been read of an export's sealed layers, in order, up to 32768 ranges. */
  async servedRanges(id: string): Promise<ByteRange[]> {
    return (await this.connection.call<{ ranges: ByteRange[] }>('servedRanges', { id })).ranges;
  }

  /**
   * All that must be at hand to open a stack's blob layers and read `ranges` of its image: whole
   * chunks, merged, with no repeats. It fetches the layers' indexes, and no data.
   */
  async locate(stack: { layers: string[]; ranges: ByteRange[] }): Promise<BlobRange[]> {
    return (await this.connection.call<{ ranges: BlobRange[] }>('locate', stack)).ranges;
  }

  /** Checks a stack's headers and indexes, and gives the least `sizeBytes` that opens it. */
  inspect(stack: { layers: string[] }): Promise<{ virtualBytes: number }> {
    return this.connection.call('inspect', stack);
  }

  /** Reads up to 64 KiB of a stack's image, with no export. */
  async read(range: { layers: string[]; offset: number; length: number }): Promise<Buffer> {
    return Buffer.from((await this.connection.call<{ hex: string }>('read', range)).hex, 'hex');
  }

  /** Counters of one export, or of all. */
  stats(id?: string): Promise<{ exports: ExportStats[] }> {
    return this.connection.call('stats', { id });
  }

  /** Removes devices and the mount, and waits for the exit. Open tops stay, for `recover`. */
  stop(): Promise<void> {
    return this.daemon.stop();
  }
}
