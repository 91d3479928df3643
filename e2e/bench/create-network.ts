import { Namespace, startStack, waitFor, type Stack } from '@offshoot/testing';
import { compare, median, timed, type Row } from './measure';
import { sharedBoots } from './stored';

const POLICY_ROUNDS = 7;

async function createMs(
  stack: Stack,
  request: Parameters<Stack['create']>[0] = {},
): Promise<number> {
  const { ms } = await timed(() => stack.create(request));
  await stack.deleteAll();
  return ms;
}

/** Two stacks, each in a network namespace that leads nowhere: one gives its guests a network, and one none. */
export async function createNetwork(
  rounds: number,
  onOpen: (close: () => Promise<void>) => void,
): Promise<Row> {
  const opened: { namespace: Namespace; stack?: Stack }[] = [];
  const close = async () => {
    for (const { namespace, stack } of opened.splice(0))
      await stack?.stop().finally(() => namespace.close());
  };
  onOpen(close);
  async function open(network: 'on' | 'off'): Promise<Stack> {
    const side: (typeof opened)[number] = { namespace: await Namespace.create() };
    opened.push(side);
    const stack = await startStack({
      namespace: side.namespace,
      env: { OFFSHOOT_NETWORK: network, OFFSHOOT_WARM_POOL_SIZE: '0' },
    });
    side.stack = stack;
    await createMs(stack);
    await waitFor(() => sharedBoots(stack.home).length > 0);
    return stack;
  }
  try {
    const [on, off] = [await open('on'), await open('off')];
    const row = await compare(
      rounds,
      () => createMs(on),
      () => createMs(off),
    );
    const restricted = [];
    for (let round = 0; round < POLICY_ROUNDS; round++) {
      restricted.push(await createMs(on, { network: { allow: ['example.test'] } }));
    }
    const note = `with a policy of its own, which is loaded first: ${median(restricted).toFixed(1)} ms`;
    return { ...row, notes: [...row.notes, note] };
  } finally {
    await close();
  }
}
