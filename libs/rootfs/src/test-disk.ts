import { execFileSync, spawnSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { flattenLayers, type Blockd } from '@offshoot/block-client';
import { applyLayer } from './apply-layer';

const env = { PATH: `${process.env.PATH}:/usr/sbin:/sbin` };
const LARGEST_DUMP_BYTES = 8 * 1024 * 1024;

/** A file as debugfs reports it. Names and content are bytes, as latin1. */
export interface Found {
  inode: number;
  type: string;
  mode: number;
  uid: number;
  gid: number;
  links: number;
  sizeBytes: number;
  sectors: number;
  /** Seconds, a point, and nine digits. */
  mtime: string;
  /** A small file's bytes, a link's target, or a device's `MAJOR:MINOR`. */
  content: string;
  xattrs: Record<string, string>;
}

/** For tests: a stack of real layers, read back by e2fsprogs alone. */
export class TestDisk {
  readonly layers: string[] = [];
  private readonly dir: string;
  private readonly raw: string;

  constructor(
    private readonly rig: { blockd: Blockd; binary: string; dir: string },
    private readonly diskBytes = 64 * 1024 * 1024,
  ) {
    this.dir = mkdtempSync(join(rig.dir, 'disk-'));
    this.raw = join(this.dir, 'raw');
  }

  async apply(tar: Buffer | AsyncIterable<Uint8Array>): Promise<void> {
    const { blockd } = this.rig;
    const { diskBytes, layers } = this;
    const dir = join(this.dir, 'scratch');
    const out = join(this.dir, `${layers.length}.lsmt`);
    mkdirSync(dir);
    try {
      const path = await applyLayer({
        tar: Buffer.isBuffer(tar) ? Readable.from([tar]) : tar,
        lower: layers[0] ? (offset, length) => blockd.read({ layers, offset, length }) : null,
        diskBytes,
        dir,
        signal: new AbortController().signal,
      });
      await blockd.captureFile({ path, sizeBytes: diskBytes, base: layers, out });
      layers.push(out);
    } finally {
      rmSync(dir, { recursive: true });
    }
  }

  /** Flattens the stack, and throws if e2fsck has anything to say about it. */
  async check(): Promise<void> {
    rmSync(this.raw, { force: true });
    await flattenLayers(this.rig.binary, this.layers, this.raw);
    const { status, stdout } = spawnSync('e2fsck', ['-fn', this.raw], { env, encoding: 'latin1' });
    // It exits with 0 for some faults, such as wrong totals. An offer to optimise is no fault.
    const remarks = stdout.split('\n').filter((line) => !/^(Pass \d|\/|$)|Optimize\?/.test(line));
    if (status !== 0 || remarks.length > 0) throw new Error(`e2fsck: ${stdout.slice(0, 2000)}`);
  }

  /** What each command prints, on the disk as `check` last saw it. */
  ask(commands: string[]): string[] {
    if (commands.length === 0) return [];
    const output = execFileSync('debugfs', ['-f', '-', this.raw], {
      input: Buffer.from(`${commands.join('\n')}\n`, 'latin1'),
      cwd: this.dir,
      env,
      encoding: 'latin1',
      stdio: 'pipe',
      maxBuffer: 1024 ** 3,
    });
    return output.split(/^debugfs: .*\n/m).slice(1);
  }

  /** Checks the disk, and lists all but its root, by path. */
  async read(): Promise<Record<string, Found>> {
    await this.check();
    const files: [string, Found][] = [];
    for (let level = [{ prefix: '', inode: 2 }]; level.length > 0;) {
      const listings = this.ask(level.map(({ inode }) => `ls -l <${inode}>`));
      const entries = level.flatMap(({ prefix }, index) =>
        parseListing(listings[index] ?? '').map(({ name, inode }) => ({
          path: prefix + name,
          inode,
        })),
      );
      const stats = this.ask(entries.map(({ inode }) => `stat <${inode}>`));
      level = [];
      for (const [index, { path, inode }] of entries.entries()) {
        const found = parseStat(inode, stats[index] ?? '');
        files.push([path, found]);
        if (found.type === 'directory') level.push({ prefix: `${path}/`, inode });
      }
    }
    this.readValues(files.map(([, found]) => found));
    return Object.fromEntries(files);
  }

  private readValues(files: Found[]): void {
    const commands: string[] = [];
    const takers: ((value: string) => void)[] = [];
    for (const found of files) {
      const { inode, type, sizeBytes, content } = found;
      const hasBlocks = (type === 'regular' || type === 'symlink') && sizeBytes > 0 && !content;
      if (hasBlocks && sizeBytes <= LARGEST_DUMP_BYTES) {
        commands.push(`dump <${inode}> value${commands.length}`);
        takers.push((value) => (found.content = value));
      }
      for (const name of Object.keys(found.xattrs)) {
        const quoted = `"${name.replaceAll('"', '""')}"`;
        commands.push(`ea_get -f value${commands.length} <${inode}> ${quoted}`);
        takers.push((value) => (found.xattrs[name] = value));
      }
    }
    this.ask(commands);
    takers.forEach((take, index) => take(readFileSync(join(this.dir, `value${index}`), 'latin1')));
  }
}

function parseListing(text: string): { name: string; inode: number }[] {
  return [...text.matchAll(/^ *(\d+) .*? \d\d:\d\d (.*)$/gm)]
    .map(([, inode, name = '']) => ({
      inode: Number(inode),
      name: name.replace(/\\x../g, (code) => String.fromCharCode(parseInt(code.slice(2), 16))),
    }))
    .filter(({ inode, name }) => inode !== 0 && name !== '.' && name !== '..');
}

function parseStat(inode: number, text: string): Found {
  const field = (pattern: RegExp) => pattern.exec(text)?.[1] ?? '';
  const low = parseInt(field(/mtime: 0x(\w+)/), 16) | 0;
  const extra = parseInt(field(/mtime: 0x\w+:(\w+)/), 16);
  const device = /number: (\d+):(\d+)/.exec(text)?.slice(1).map(Number).join(':');
  return {
    inode,
    type: field(/Type: (\w+)/),
    mode: parseInt(field(/Mode: +(\d+)/), 8),
    uid: Number(field(/User: +(-?\d+)/)) >>> 0,
    gid: Number(field(/Group: +(-?\d+)/)) >>> 0,
    links: Number(field(/Links: (\d+)/)),
    sizeBytes: Number(field(/Size: (\d+)/)),
    sectors: Number(field(/Blockcount: (\d+)/)),
    mtime: `${low + (extra & 3) * 2 ** 32}.${`${extra >>> 2}`.padStart(9, '0')}`,
    content: device ?? field(/Fast link dest: "(.*)"\n/s),
    xattrs: Object.fromEntries(
      [...text.matchAll(/^ {2}(.+?) \(\d+\)/gm)].map(([, name = '']) => [
        name.replaceAll('\\"', '"'),
        '',
      ]),
    ),
  };
}
