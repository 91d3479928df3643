import { startStack, type Stack } from '@offshoot/testing';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { describeClients } from './clients/interpreter';
import { Interpreter } from './interpreter-client';

const BASH = { language: 'bash' };
const PNG_MAGIC = '89504e470d0a1a0a';

let stack: Stack;
let box: Interpreter;

const open = (id: string) => new Interpreter(stack.client, id);
const create = async (env: Record<string, string> = {}, template = 'interpreter') =>
  open(await stack.create({ template, env }));

beforeAll(async () => {
  stack = await startStack();
  box = await create({ GIVEN: 'at create' });
});
afterAll(() => stack?.stop());

/** Runs code until it has written something, and then goes away. */
async function abandon(code: string, more?: object) {
  for await (const { type } of box.stream(code, more)) if (type === 'stdout') return;
  throw new Error('the code wrote nothing');
}

describe('Python', () => {
  test('begins with the libraries imported, and nothing run', async () => {
    const code = `import sys
{'pandas', 'numpy', 'scipy.stats', 'matplotlib.pyplot'} - set(sys.modules), 'pd' in dir()`;
    expect(await box.run(code)).toMatchObject({ text: '(set(), False)', count: 1 });
  });

  test('keeps its state, and streams any text', async () => {
    await box.value('kept = 41');
    const code = 'print("é😀"); print("bad", file=sys.stderr); kept + 1';
    const expected = { stdout: 'é😀\n', stderr: 'bad\n', text: '42', error: undefined, count: 3 };
    expect(await box.run(code)).toMatchObject(expected);
  });

  test("runs as user at home, with the sandbox's variables, and a run's own for that run", async () => {
    const code = `import os; ' '.join([str(os.getuid()), os.getcwd(), os.environ['GIVEN'], os.getenv('OWN', '-')])`;
    const env_vars = { GIVEN: 'for once', OWN: 'too' };
    expect(await box.value(code, { env_vars })).toBe('1000 /home/user for once too');
    expect(await box.value(code)).toBe('1000 /home/user at create -');
  });

  test('gives a table as HTML and as data, and a dictionary as JSON', async () => {
    const code = `import pandas as pd
display({'a': [1, None]})
pd.DataFrame({'n': [1.5, None], 'day': pd.to_datetime(['2020-01-02', None])})`;
    expect((await box.run(code)).results).toMatchObject([
      { is_main_result: false, json: { a: [1, null] } },
      {
        is_main_result: true,
        html: expect.stringContaining('<table'),
        data: { n: [1.5, null], day: ['2020-01-02T00:00:00', null] },
      },
    ]);
  });

  test('gives a figure as a PNG and as its numbers', async () => {
    const code = `import matplotlib.pyplot as plt
plt.bar(['a', 'b'], [3, 4], label='sold'); plt.ylabel('Mass (kg)'); plt.show()`;
    const [figure, ...others] = (await box.run(code)).results;
    expect(others).toEqual([]);
    expect(Buffer.from(figure!.png as string, 'base64').toString('hex', 0, 8)).toBe(PNG_MAGIC);
    expect(figure!.chart).toMatchObject({
      ...{ type: 'bar', y_unit: 'kg' },
      elements: [
        { label: 'a', value: 3, group: 'sold' },
        { label: 'b', value: 4, group: 'sold' },
      ],
    });
  });

  test('gives an exception with a plain traceback', async () => {
    const { error } = await box.run('def halve(n):\n  return n / 0\nhalve(1)');
    expect(error).toMatchObject({ name: 'ZeroDivisionError', value: 'division by zero' });
    expect(error!.traceback).toContain('return n / 0');
    expect(error!.traceback).not.toContain('\x1b');
  });

  test('is interrupted when its caller goes away', async () => {
    await abandon('import time; print("begun", flush=True); time.sleep(1e6); kept = 0');
    expect(await box.value('kept')).toBe('41');
  });
});

describe('bash', () => {
  test('keeps its state, has the variables, and reports a failure', async () => {
    await box.run('cd /tmp; kept=41', BASH);
    const code = 'echo $(whoami) $PWD $kept $GIVEN $(printenv OWN); printf é >&2; (exit 3)';
    expect(await box.run(code, { ...BASH, env_vars: { OWN: "it's" } })).toMatchObject({
      ...{ stdout: "user /tmp 41 at create it's\n", stderr: 'é' },
      error: { name: 'ExitStatus', value: '3' },
    });
    expect(await box.run('echo "$OWN"', BASH)).toMatchObject({ stdout: '\n', error: undefined });
  });

  test('is interrupted when its caller goes away', async () => {
    await abandon('echo begun; while :; do sleep 1000; done; kept=0', BASH);
    expect((await box.run('echo $kept', BASH)).stdout).toBe('41\n');
  });

  test('starts again after its process has ended, and says so', async () => {
    expect((await box.run('kill -9 $$', BASH)).error).toMatchObject({ name: 'ContextEnded' });
    const { stdout, stderr } = await box.run('echo "$kept"', BASH);
    expect([stdout, stderr]).toEqual(['\n', expect.stringContaining('without its state')]);
  });
});

describe('the service', () => {
  test('makes, lists, restarts and deletes contexts', async () => {
    const made = (await box.ask('POST', '/contexts', { ...BASH, cwd: '/var' })).body as any;
    const own = { context_id: made.id };
    expect((await box.ask('GET', '/contexts')).body).toEqual([
      { id: expect.any(String), language: 'python', cwd: '/home/user' },
      { id: expect.any(String), language: 'bash', cwd: '/home/user' },
      { id: made.id, language: 'bash', cwd: '/var' },
    ]);
    const running = box.stream('mine=1; cd /; sleep 1000', own);
    await running.next();
    expect((await box.ask('POST', `/contexts/${made.id}/restart`)).status).toBe(204);
    const rest = [];
    for await (const line of running) rest.push(line);
    expect(rest).toContainEqual(expect.objectContaining({ name: 'ContextEnded' }));
    expect((await box.run('echo $PWD $mine', own)).stdout).toBe('/var\n');
    expect((await box.ask('DELETE', `/contexts/${made.id}`)).status).toBe(204);
    expect((await box.ask('POST', '/execute', { code: '', ...own })).status).toBe(404);
  });

  test.each([
    ['/execute', { code: '1', language: 'r' }, /'r' is not supported/],
    ['/execute', { code: '1', language: 'python', context_id: 'x' }, /not both/],
    ['/execute', { code: '1', timeout: 1 }, /timeout: there is no such field/],
    ['/execute', { code: '1', env_vars: { A: 1 } }, /A must be text/],
    ['/execute', {}, /code: is required/],
    ['/contexts', { language: 'java' }, /'java' is not supported/],
    ['/contexts', { cwd: '/nowhere' }, /not a directory/],
  ])('refuses %s %j', async (path, body, message) => {
    expect(await box.ask('POST', path, body)).toMatchObject({
      status: 400,
      body: { message: expect.stringMatching(message) },
    });
  });
});

describe('clones', () => {
  const IMPORTS = 'import random, numpy as np\n';
  const draw = async (from: Interpreter, sources: string[]) =>
    (await from.run(`${IMPORTS}[${sources.map((each) => `${each}.random()`)}]`)).results[0]!
      .json as number[];

  test('that are created draw different numbers, unless they are given a seed', async () => {
    const [other, seeded] = await Promise.all([
      create({}, 'code-interpreter-v1'),
      create({ OFFSHOOT_SEED: '7' }),
    ]);
    const drawn = await Promise.all(
      [box, other, seeded].map((each) => draw(each, ['random', 'np.random'])),
    );
    expect(new Set(drawn.flat()).size).toBe(6);
    expect(drawn[2]).toEqual(await draw(box, ['random.Random(7)', 'np.random.RandomState(7)']));
    for (const { id } of [other, seeded]) await stack.client.call('sandbox.delete', { id });
  });

  test('keep their variables through a pause and a fork, and share only what was seeded', async () => {
    await box.value(`${IMPORTS}np.random.seed(1)
fresh = [np.random.default_rng(), random.Random()]; seeded = np.random.default_rng(1)
for _ in range(100): np.random.default_rng()`);
    await stack.client.call('sandbox.pause', { id: box.id });
    await stack.client.call('sandbox.resume', { id: box.id });
    const { sandboxes } = await stack.client.call('sandbox.fork', { id: box.id, count: 1 });
    const fork = open(sandboxes[0]!.id);
    const sources = ['random', 'fresh[0]', 'fresh[1]', 'np.random', 'seeded'];
    const [ours, theirs] = await Promise.all([draw(box, sources), draw(fork, sources)]);
    expect(ours.map((each, at) => each === theirs[at])).toEqual([false, false, false, true, true]);
    expect(await fork.value(`f"{kept} {os.environ['OFFSHOOT_SANDBOX_ID']}"`)).toBe(`41 ${fork.id}`);
  });
});

describeClients(() => ({ stack, id: box.id }));
