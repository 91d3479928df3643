// `npm run bench:turnover`: distinct images run in turn through a node cache a fifth of their size.
import { execFileSync } from 'node:child_process';
import { createHash, randomBytes } from 'node:crypto';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { busybox, makeImage, makeLayer, writeLayout } from '@offshoot/test-images';
import { startStack } from '@offshoot/testing';
import { cacheStats } from './stored';

const IMAGES = 30;
/** Random, so that it is stored at this size, and shares nothing with another image. */
const DATA_MIB = 16;
const CACHE_MIB = (IMAGES * DATA_MIB) / 5;
const SAMPLE_MS = 250;

const mib = (bytes: number) => (bytes / 2 ** 20).toFixed(1);

/** The cache's writer stands still meanwhile, or `du` could count a file and its successor. */
function diskUse(dir: string, writerPid: number): number {
  process.kill(writerPid, 'SIGSTOP');
  try {
    return Number.parseInt(execFileSync('du', ['-s', '--block-size=1', dir], { encoding: 'utf8' }));
  } finally {
    process.kill(writerPid, 'SIGCONT');
  }
}

const stack = await startStack({ env: { OFFSHOOT_NODE_CACHE_MIB: `${CACHE_MIB}` } });
let sampler: NodeJS.Timeout | undefined;
const stop = () => {
  clearInterval(sampler);
  return stack.stop();
};
process.once('SIGINT', () => void stop().finally(() => process.exit(130)));
try {
  const sums = new Map<string, string>();
  const shell = makeLayer(busybox());
  for (let n = 1; n <= IMAGES; n++) {
    const [name, data] = [`image-${n}`, randomBytes(DATA_MIB * 2 ** 20)];
    const layout = join(stack.home, 'layout');
    const image = makeImage({ layers: [shell, makeLayer([{ path: 'data', data }], 'plain')] });
    await stack.cli('template', 'pull', writeLayout(layout, { [name]: image }), '--name', name);
    rmSync(layout, { recursive: true });
    sums.set(name, createHash('md5').update(data).digest('hex'));
  }
  console.log(
    `${IMAGES} images, each with ${DATA_MIB} MiB of its own; a cache of ${CACHE_MIB} MiB`,
  );

  const { pid, url } = await stack.ready('vm-host-1');
  let [peakBytes, samples] = [0, 0];
  const cacheDir = join(stack.home, 'nodes/node-1/cache');
  sampler = setInterval(() => {
    try {
      peakBytes = Math.max(peakBytes, diskUse(cacheDir, pid));
      samples++;
    } catch {
      // A file went as its writer came to a stop. The count of samples leaves this one out.
    }
  }, SAMPLE_MS);

  // The first pass boots each image. By the second, all that it brought has been evicted.
  for (const pass of ['boot', 'restore']) {
    for (const [name, sum] of sums) {
      const began = performance.now();
      const id = await stack.create({ template: name });
      const found = await stack.sh(id, 'md5sum /data');
      if (!found.startsWith(sum)) throw new Error(`${name} holds ${found}, not ${sum}`);
      await stack.client.call('sandbox.delete', { id });
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      console.log(`${pass} ${name}: right content in ${seconds} s; peak ${mib(peakBytes)} MiB`);
      if (peakBytes > CACHE_MIB * 2 ** 20) throw new Error('the cache exceeded its bound');
    }
  }
  if (samples === 0) throw new Error("the cache's folder could not be measured");
  const { fetchedBytes, evictions } = await cacheStats(stack.home, url);
  console.log(
    `The node fetched ${mib(fetchedBytes)} MiB and evicted ${evictions} chunks. ` +
      `In ${samples} samples its cache took at most ${mib(peakBytes)} of ${CACHE_MIB} MiB.`,
  );
} finally {
  await stop();
}
