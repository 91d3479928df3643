// `npm run bench:transfer [-- MIB]`: how much each service grows while a large file passes through.
import { createHash, randomBytes } from 'node:crypto';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { nodeResources, startStack } from '@offshoot/testing';
import { Sandbox } from 'e2b';

const MAX_GROWTH_MIB = 100;
const STALL_MS = 10_000;
const HOUR_MS = 3600_000;
const PATH = '/home/user/large';
/** Written to `clear_refs`, it sets a process's peak resident size to the present one. */
const RESET_PEAK = '5';

const sizeMib = Number(process.argv[2] ?? 1024);
if (!Number.isInteger(sizeMib) || sizeMib < 1 || sizeMib > 4096 || process.argv.length > 3) {
  console.error('usage: npm run bench:transfer [-- MIB], with MIB from 1 to 4096');
  process.exit(2);
}

const noise = randomBytes(2 ** 20);
/** It does not compress, and each MiB differs, so that one out of place changes the digest. */
function* content(): Generator<Buffer> {
  for (let n = 0; n < sizeMib; n++) {
    const piece = Buffer.from(noise);
    piece.writeUInt32BE(n);
    yield piece;
  }
}

async function digestOf(pieces: AsyncIterable<Uint8Array> | Iterable<Uint8Array>) {
  const hash = createHash('sha256');
  for await (const piece of pieces) hash.update(piece);
  return hash.digest('hex');
}

function statusMib(pid: number, field: 'VmRSS' | 'VmHWM'): number {
  const status = readFileSync(`/proc/${pid}/status`, 'utf8');
  return Number(new RegExp(`^${field}:\\s+(\\d+)`, 'm').exec(status)?.[1]) / 1024;
}

/** Every process of the stack but the guest's own, by name. */
async function services(): Promise<[string, number][]> {
  const { pid } = await stack.ready('vm-host-1');
  const { blockdPids } = nodeResources(join(stack.home, 'nodes/node-1'), pid);
  return [...(await stack.processes()), ...blockdPids.map((pid) => ({ name: 'blockd', pid }))]
    .map(({ name, pid }): [string, number] => [name, pid ?? 0])
    .filter(([, pid]) => pid > 0);
}

/** Growth counts from the least that a process has held between transfers, so that it adds up. */
const leastMib = new Map<number, number>();

async function measure(title: string, transfer: () => Promise<unknown>): Promise<void> {
  const before = (await services()).map(([name, pid]) => {
    writeFileSync(`/proc/${pid}/clear_refs`, RESET_PEAK);
    const mib = Math.min(statusMib(pid, 'VmRSS'), leastMib.get(pid) ?? Infinity);
    leastMib.set(pid, mib);
    return { name, pid, mib };
  });
  const began = performance.now();
  await transfer();
  const seconds = (performance.now() - began) / 1000;
  console.log(`${title}: ${sizeMib} MiB in ${seconds.toFixed(0)} s`);
  for (const { name, pid, mib } of before) {
    const growth = Math.max(statusMib(pid, 'VmHWM') - mib, 0);
    const isWithin = growth <= MAX_GROWTH_MIB;
    if (!isWithin) process.exitCode = 1;
    const verdict = isWithin ? '' : `, which is over ${MAX_GROWTH_MIB}`;
    console.log(
      `  ${name.padEnd(16)} ${mib.toFixed(0)} MiB, and at most ${growth.toFixed(0)} more${verdict}`,
    );
  }
}

const expected = await digestOf(content());

/** It starts late, so that a service with no back-pressure would have to hold the file. */
async function check(pieces: AsyncIterable<Uint8Array>): Promise<void> {
  await sleep(STALL_MS);
  if ((await digestOf(pieces)) !== expected) throw new Error('the file came back changed');
}

const stack = await startStack();
process.once('SIGINT', () => void stack.stop().finally(() => process.exit(130)));
try {
  const file = { id: await stack.create({ timeoutMs: null }), path: PATH };
  await measure('upload', () => stack.client.upload(file, Readable.from(content())));
  await measure('download', async () => check(await stack.client.download(file)));

  await using overHttp = await stack.connect('http');
  const source = { digest: `sha256:${expected}`, sizeBytes: sizeMib * noise.length, open: content };
  await measure('upload for a build', () => overHttp.uploadMissing([source]));

  Object.assign(process.env, stack.variables);
  const { files } = await Sandbox.create({ timeoutMs: HOUR_MS, requestTimeoutMs: HOUR_MS });
  const write = (useOctetStream: boolean) =>
    files.write(PATH, Readable.toWeb(Readable.from(content(), { objectMode: false })), {
      useOctetStream,
    });
  await measure("E2B's files.write, of a stream", () => write(true));
  await measure("E2B's files.read, as a stream", async () =>
    check(await files.read(PATH, { format: 'stream' })),
  );
  await measure("E2B's files.write, as multipart", () => write(false));
} finally {
  await stack.stop();
}
