import type { Stack } from '@offshoot/testing';

/** What the first node's pool has ready of a stage, or how many of it starts have taken. */
export async function poolMetric(
  stack: Stack,
  name: 'ready' | 'takes_total',
  stage: string,
): Promise<number> {
  const text = await (await fetch(`${(await stack.ready('vm-host-1')).url}/metrics`)).text();
  const line = new RegExp(`^offshoot_node_pool_${name}\\{.*stage="${stage}".*\\} (\\d+)`, 'm');
  return Number(line.exec(text)?.[1] ?? 0);
}
