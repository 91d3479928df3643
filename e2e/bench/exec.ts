import { randomId } from '@offshoot/contracts';
import { hello, type BareVm } from './floor/bare-vm';
import { compare, timed, type Bench, type Row } from './measure';

const argv = ['true'];

export async function bareExec({ agent }: BareVm, words: string[]): Promise<void> {
  const wait = { stdin: 'closed', maxBytes: 4096, waitMs: 600_000 } as const;
  const { exit, payload } = await agent.call('command.start', {
    id: randomId(),
    argv: words,
    ...wait,
  });
  if (exit?.exitCode !== 0) throw new Error(`${words[0]} failed: ${payload.toString()}`);
}

/** Both guests are from the same snapshot. */
export async function exec({ stack, floor, rounds, onEnd }: Bench): Promise<Row> {
  const id = await stack.create({ timeoutMs: null });
  const snapshot = await floor.flatten();
  const vm = await floor.spawn(snapshot);
  onEnd(() => vm.end().then(() => floor.remove(snapshot.memory)));
  await vm.restore(snapshot.deviceState);
  await hello(vm, true);
  const ours = async () => {
    const { ms, result } = await timed(() => stack.client.call('sandbox.exec', { id, argv }));
    if (result.exitCode !== 0) throw new Error(`the command gave ${JSON.stringify(result)}`);
    return ms;
  };
  return compare(rounds, ours, async () => (await timed(() => bareExec(vm, argv))).ms);
}
