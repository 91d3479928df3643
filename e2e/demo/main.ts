// `npm run demo`: the main job, on a stack of its own that is gone afterwards.
import { constants } from 'node:os';
import type { Client } from '@offshoot/sdk';
import { startThrowawayStack } from './throwaway-stack';
import { tour, type Timings } from './tour';

const CLEAN_UP_TIMEOUT_MS = 60_000;

async function printTimings(client: Client, timings: Timings): Promise<void> {
  const [node] = (await client.call('node.list', {})).nodes;
  if (!node) throw new Error('the stack has lost its node');
  const { name, version, accelerator } = node.vmm;
  console.log('\nTimings at a NATS client, one run each');
  console.log(`VMM ${name} ${version}, accelerator ${accelerator}, front end ${node.frontEnd}`);
  for (const [step, ms] of timings) {
    console.log(`   ${step.padEnd(30)}${ms.toFixed(0).padStart(7)} ms`);
  }
  if (accelerator !== 'kvm') {
    console.log('The guests were emulated, which is slow. `npx offshoot doctor` says why.');
  }
}

/** Stopping a stack would pause its sandboxes, which is wasted on these. */
async function deleteSandboxes(client: Client): Promise<void> {
  const options = { signal: AbortSignal.timeout(CLEAN_UP_TIMEOUT_MS) };
  const { sandboxes } = await client.call('sandbox.list', {}, options);
  await Promise.all(sandboxes.map(({ id }) => client.call('sandbox.delete', { id }, options)));
}

const interruption = new AbortController();
for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP'] as const) {
  process.on(name, () => {
    if (!interruption.signal.aborted) console.error('\nInterrupted: cleaning up.');
    process.exitCode = 128 + constants.signals[name];
    interruption.abort();
  });
}

function fail(error: unknown): void {
  console.error(`\nThe demo failed: ${(error as Error).message}`);
  process.exitCode ??= 1;
}

const stack = await startThrowawayStack();
let client: Client | undefined;
try {
  client = await stack.connect();
  await printTimings(client, await tour(client, interruption.signal));
} catch (error) {
  if (!interruption.signal.aborted) {
    fail(error);
    for (const line of await stack.complaints()) console.error(line);
  }
} finally {
  if (client) await deleteSandboxes(client).catch(fail);
  await client?.close();
  await stack.remove().catch(fail);
}
if (!process.exitCode) {
  console.log('\nAll of it is cleaned up. To go on: npx offshoot run base -- python3 -V');
}
