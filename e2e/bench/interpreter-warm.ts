import { Offshoot, type CodeOptions, type SandboxHandle } from '@offshoot/sdk';
import { startStack, type Stack } from '@offshoot/testing';
import { networking } from './isolate';
import { compare, median, timed, type Row } from './measure';

const MAX_ROUNDS = 3;
export const TEMPLATE = 'interpreter';
const CELL = `import matplotlib.pyplot, numpy, pandas, scipy.stats
int(pandas.DataFrame({'a': [1, 2, 3]}).a.sum())`;

export async function runCell(sandbox: SandboxHandle, options?: CodeOptions): Promise<void> {
  const { text, error } = await sandbox.runCode(CELL, options);
  if (text !== '6') throw new Error(`the cell gave ${error?.traceback ?? text}`);
}

export async function prepareInterpreter({ client }: Stack): Promise<void> {
  const { error } = await client.call('template.prepare', { images: [TEMPLATE], waitMs: 3600_000 });
  if (error) throw new Error(error.message);
}

/** The first result of a new sandbox, against that of a new kernel in one that runs already. */
export async function interpreterWarm(
  rounds: number,
  onOpen: (close: () => Promise<void>) => void,
): Promise<Row> {
  const stack = await startStack({ env: networking });
  onOpen(() => stack.stop());
  await prepareInterpreter(stack);
  const create = () => Offshoot.from(stack.client).sandbox.create({ template: TEMPLATE });
  const kernelStartsMs: number[] = [];

  const warm = async () => {
    const { ms } = await timed(async () => runCell(await create()));
    await stack.deleteAll();
    return ms;
  };
  const cold = async () => {
    await using sandbox = await create();
    // The emulator has then translated the service, and much of Python.
    await runCell(sandbox);
    const { ms } = await timed(async () => {
      const startedMs = performance.now();
      const context = await sandbox.context.create();
      kernelStartsMs.push(performance.now() - startedMs);
      await runCell(sandbox, { context });
    });
    return ms;
  };
  const row = await compare(Math.min(rounds, MAX_ROUNDS), warm, cold);
  const note = `of the baseline, starting the kernel: ${median(kernelStartsMs.slice(1)).toFixed(1)} ms`;
  return { ...row, notes: [...row.notes, note] };
}
