import { compare, median, quiet, timed, uploaded, type Bench, type Row } from './measure';
import { Profile } from './profile';

const [EARLY, LATE] = [5, 200];
/** Each round of `history-step` takes 200 steps. */
const MAX_HISTORIES = 5;
/** Each step rewrites one file and adds another. */
const work = (step: number) =>
  `head -c 65536 /dev/urandom >state; head -c 16384 /dev/urandom >file-${step}`;

/** A sandbox that has all the steps before `step`. */
async function before({ stack }: Bench, step: number): Promise<string> {
  const id = await stack.create({ history: true });
  for (let number = 1; number < step; number++) await stack.sh(id, work(number));
  return id;
}

/** Around each of the two steps, so that one history gives five samples. */
export async function historyStep(bench: Bench): Promise<Row> {
  const { stack, traces, rounds } = bench;
  const side = (step: number) => {
    const profile = new Profile(traces);
    const run = async () => {
      await stack.deleteAll();
      const id = await before(bench, step - 2);
      const addedMs: number[] = [];
      for (let number = step - 2; number <= step + 2; number++) {
        await uploaded(bench);
        await quiet();
        const request = { id, script: work(number) };
        const made = await stack.client.call('sandbox.exec', request, profile.next());
        if (made.step !== number || made.stepFailure) throw new Error(JSON.stringify(made));
        addedMs.push(await profile.latest('scheduler.step'));
      }
      return median(addedMs);
    };
    return run;
  };
  return compare(Math.min(rounds, MAX_HISTORIES), side(LATE), side(EARLY), { cold: true });
}

/** From the call until a first command has answered. */
export async function historyRestore(bench: Bench): Promise<Row> {
  const { stack, rounds } = bench;
  const id = await before(bench, LATE + 1);
  await uploaded(bench);
  const side = (step: number) => async () => {
    const { ms, result: child } = await timed(async () => {
      const { sandboxes } = await stack.client.call('sandbox.fork', { id, step, history: false });
      const child = sandboxes[0]?.id ?? '';
      await stack.sh(child, `test -e file-${step} -a ! -e file-${step + 1}`);
      return child;
    });
    await stack.client.call('sandbox.delete', { id: child });
    return ms;
  };
  return compare(rounds, side(LATE), side(1));
}
