/** What the contract suite needs around a real blockd. Not part of the library. */
import { execFile, spawn } from 'node:child_process';
import { createCipheriv, createHash } from 'node:crypto';
import { once } from 'node:events';
import { mkdir, mkdtemp, open, readdir, readFile, rm, writeFile } from 'node:fs/promises';
import type { FileHandle } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { promisify } from 'node:util';
import { Blockd, type LingeringOptions } from './blockd';
import { clearNode, compressLayer, importLayer } from './commands';
import { FakeSupplier } from './fake-supplier';
import type { BlockExport, FrontEnd } from './types';

export const PAGE = 4096;
export const MIB = 1 << 20;
export const run = promisify(execFile);

/** Incompressible bytes that depend only on the seed. */
export function noise(seed: string | number, length: number): Buffer {
  const key = createHash('sha256').update(String(seed)).digest();
  return createCipheriv('aes-256-ctr', key, Buffer.alloc(16)).update(Buffer.alloc(length));
}

/** Stands in for a large buffer in an assertion, whose diff would take minutes. */
export function digest(bytes: Buffer): string {
  return createHash('sha256').update(bytes).digest('hex');
}

export async function readAt(path: string, start: number, length: number): Promise<Buffer> {
  const file = await open(path);
  try {
    const { buffer, bytesRead } = await file.read(Buffer.alloc(length), 0, length, start);
    return buffer.subarray(0, bytesRead);
  } finally {
    await file.close();
  }
}

/** An open disk, beside a plain copy of what it should hold. */
export class ModelledDisk {
  constructor(
    readonly disk: BlockExport,
    readonly file: FileHandle,
    readonly model: Buffer,
  ) {}

  async write(start: number, data: Buffer): Promise<void> {
    await this.file.write(data, 0, data.length, start);
    data.copy(this.model, start);
  }

  /** The digest of what blockd serves now, read past any cache of the kernel's. */
  async served(): Promise<string> {
    const args = [`if=${this.disk.path}`, 'iflag=direct', 'bs=1M', 'status=none'];
    return digest((await run('dd', args, { encoding: 'buffer', maxBuffer: 64 * MIB })).stdout);
  }
}

/** A folder, a blockd in it, and the undoing of whatever a test starts, newest first. */
export class Rig {
  blockd!: Blockd;
  readonly blobs: FakeSupplier;
  private readonly undo: (() => Promise<unknown>)[] = [];
  private names = 0;

  private constructor(
    private readonly binary: string,
    private readonly frontEnd: FrontEnd | 'none',
    readonly dir: string,
  ) {
    this.blobs = new FakeSupplier(join(dir, 'chunks'));
  }

  static async start(binary: string, frontEnd: FrontEnd | 'none'): Promise<Rig> {
    const rig = new Rig(binary, frontEnd, await mkdtemp(join(tmpdir(), 'blockd-')));
    rig.defer(() => rm(rig.dir, { recursive: true }));
    rig.blockd = await rig.daemon('run');
    return rig;
  }

  defer(step: () => Promise<unknown>): void {
    this.undo.unshift(step);
  }

  async dispose(): Promise<void> {
    const failures: unknown[] = [];
    for (const step of this.undo) await step().catch((error) => failures.push(error));
    if (failures.length > 0) throw new AggregateError(failures, 'clean-up failed');
  }

  async daemon(name: string): Promise<Blockd> {
    const { binary, frontEnd, blobs } = this;
    const blockd = await Blockd.start({ binary, frontEnd, blobs, runDir: join(this.dir, name) });
    this.defer(() => blockd.stop());
    return blockd;
  }

  /** Becomes the owner of a blockd that lingers, in the folder `lingering`. */
  async own(how: 'startLingering' | 'adopt', change: Partial<LingeringOptions> = {}) {
    const { binary, frontEnd, blobs } = this;
    const [runDir, lingerMs, silenceMs] = [join(this.dir, 'lingering'), 120_000, 120_000];
    const blockd = await Blockd[how]({
      binary,
      frontEnd,
      blobs,
      runDir,
      lingerMs,
      silenceMs,
      ...change,
    });
    if (how === 'startLingering') this.defer(() => clearNode(binary, runDir));
    return (this.blockd = blockd);
  }

  /** A path that nothing has used. */
  path(folder = this.dir): string {
    return join(folder, `${this.names++}.lsmt`);
  }

  async layer(image: Buffer): Promise<string> {
    const out = this.path();
    await writeFile(`${out}.raw`, image);
    return (await importLayer(this.binary, `${out}.raw`, out)).path;
  }

  /** Compresses a layer, and gives its name as a blob of the fake supplier's. */
  async blob(layer: string, options?: Parameters<typeof compressLayer>[3]): Promise<string> {
    const out = this.path();
    await compressLayer(this.binary, layer, out, options);
    return this.blobs.add(await readFile(out));
  }

  /** Opens `layers` as a disk that should hold `image`. */
  async disk(layers: string[], image: Buffer, top = this.path()): Promise<ModelledDisk> {
    const disk = await this.blockd.openDisk({ layers, top, sizeBytes: image.length });
    const file = await open(disk.path, 'r+');
    this.defer(() => file.close());
    return new ModelledDisk(disk, file, Buffer.from(image));
  }

  /** Seals and finishes a disk's top. */
  async snapshot({ disk }: ModelledDisk): Promise<string> {
    const { sealed } = await this.blockd.seal(disk.id, this.path());
    if (sealed === null) throw new Error('nothing was sealed');
    return (await this.blockd.finish(sealed)).path;
  }

  /** Mounts a small filesystem, so that a test can fill it. */
  async smallFolder(sizeBytes: number): Promise<string> {
    const folder = join(this.dir, 'small');
    await mkdir(folder);
    await run('mount', ['-t', 'tmpfs', '-o', `size=${sizeBytes}`, 'tmpfs', folder]);
    this.defer(() => run('umount', ['--lazy', folder]));
    return folder;
  }

  /** Starts a process that prints a line when it is ready, and one for each line it is sent. */
  async helper(command: string, args: string[]) {
    const child = spawn(command, args, { stdio: ['pipe', 'pipe', 'inherit'] });
    const closed = once(child, 'close');
    const end = () => (child.kill('SIGKILL'), closed);
    this.defer(end);
    const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
    const answer = async () => {
      const next = await lines.next();
      if (next.done) throw new Error(`${command} ended early`);
      return next.value;
    };
    await answer();
    const ask = (line: string) => (child.stdin.write(`${line}\n`), answer());
    return { pid: Number(child.pid), ask, end };
  }

  /** Maps a file privately, as a VMM does, then evaluates Python with the mapping as `ram`. */
  mapper(path: string) {
    const script = [
      'import mmap, os, sys',
      'ram = mmap.mmap(os.open(sys.argv[1], os.O_RDONLY), 0, mmap.MAP_PRIVATE)',
      'def put(page, value): ram[page * 4096 : (page + 1) * 4096] = bytes([value]) * 4096',
      'print("mapped")',
      'for line in sys.stdin: print(eval(line))',
    ];
    return this.helper('python3', ['-uIS', '-c', script.join('\n'), path]);
  }

  /** A shell that runs as `uid` in its own mount namespace, where `folder` is its alone. */
  async jail(uid: number) {
    const folder = join(this.dir, `jail-${this.names++}`);
    await mkdir(folder);
    const shell = 'echo ready; while read -r line; do echo $(eval "$line" 2>&1); done';
    const drop = `setpriv --reuid ${uid} --regid ${uid} --clear-groups sh -c "$1"`;
    const enter = `mount -t tmpfs -o mode=755 tmpfs "$0" && cd "$0" && exec ${drop}`;
    return { folder, ...(await this.helper('unshare', ['-m', 'sh', '-c', enter, folder, shell])) };
  }
}

/** The machine's ublk devices, started or not. */
export async function ublkDevices(): Promise<string[]> {
  return (await readdir('/dev')).filter((name) => /^ublk[bc]\d+$/.test(name)).sort();
}
