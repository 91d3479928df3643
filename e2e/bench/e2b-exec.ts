import { Sandbox } from 'e2b';
import { compare, timed, type Bench, type Row } from './measure';

/** One command through E2B's published SDK, against the words that it sends, over NATS. */
export async function e2bExec({ stack, rounds }: Bench): Promise<Row> {
  const { E2B_API_URL: apiUrl, E2B_SANDBOX_URL: sandboxUrl, E2B_API_KEY: apiKey } = stack.variables;
  const sandbox = await Sandbox.create({ apiUrl, sandboxUrl, apiKey, timeoutMs: 3600_000 });
  const [id, argv] = [sandbox.sandboxId, ['/bin/bash', '-l', '-c', 'echo hello']];
  const side = (run: () => Promise<{ stdout: string }>) => async () => {
    const { ms, result } = await timed(run);
    if (result.stdout !== 'hello\n') throw new Error(`the command gave ${JSON.stringify(result)}`);
    return ms;
  };
  return compare(
    rounds,
    side(() => sandbox.commands.run('echo hello')),
    side(() => stack.client.call('sandbox.exec', { id, argv })),
  );
}
