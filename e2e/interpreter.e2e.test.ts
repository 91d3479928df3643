import { once } from 'node:events';
import { request } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { Sandbox } from '@e2b/code-interpreter';
import { Offshoot, type CodeOptions, type SandboxHandle } from '@offshoot/sdk';
import { startStack, type Stack } from '@offshoot/testing';
import { afterAll, beforeAll, describe, expect, test, vi } from 'vitest';
import { describeClients } from './clients/interpreter';
import { runPython } from './python';

const BASH = { language: 'bash' };
const PNG_MAGIC = '89504e470d0a1a0a';

let stack: Stack;
let box: SandboxHandle;

const create = (env: Record<string, string> = {}) =>
  Offshoot.from(stack.client).sandbox.create({ template: 'interpreter', env });

beforeAll(async () => {
  stack = await startStack();
  box = await create({ GIVEN: 'at create' });
});
afterAll(() => stack?.stop());

/** The text of the code's last expression. An error throws. */
async function value(code: string, options?: CodeOptions, where = box) {
  const { text, error } = await where.runCode(code, options);
  if (error) throw new Error(error.traceback);
  return text;
}

/** With no SDK in between. */
async function post(path: string, body: object) {
  const tunnel = await stack.client.tunnel({ id: box.id, port: 49999 });
  const sent = request({ method: 'POST', path, createConnection: () => tunnel });
  const [response] = await once(sent.end(JSON.stringify(body)), 'response');
  return { status: response.statusCode, text: (await buffer(response)).toString('latin1') };
}

/** Runs code until it has written something, and then goes away. */
async function abandon(code: string, options?: CodeOptions) {
  for await (const { type } of box.streamCode(code, options)) if (type === 'stdout') return;
  throw new Error('the code wrote nothing');
}

describe('Python', () => {
  test('begins with the libraries imported, and nothing run, and answers in lines of ASCII', async () => {
    const code = `import sys
{'pandas', 'numpy', 'scipy.stats', 'matplotlib.pyplot'} - set(sys.modules), 'pd' in dir()`;
    const { text } = await post('/execute', { code: `${code}, 'é'` });
    expect(text.split(/(?<=\n)/).map((line) => JSON.parse(line))).toEqual([
      { type: 'number_of_executions', execution_count: 1 },
      { type: 'result', is_main_result: true, text: "(set(), False, 'é')" },
      { type: 'end_of_execution' },
    ]);
  });

  test('keeps its state, and streams any text', async () => {
    await value('kept = 41');
    const code = 'print("é😀"); print("bad", file=sys.stderr); kept + 1';
    const expected = { stdout: 'é😀\n', stderr: 'bad\n', text: '42', error: null };
    expect(await box.runCode(code)).toMatchObject(expected);
  });

  test("runs as user at home, with the sandbox's variables, and a run's own for that run", async () => {
    const code = `import os; ' '.join([str(os.getuid()), os.getcwd(), os.environ['GIVEN'], os.getenv('OWN', '-')])`;
    const env = { GIVEN: 'for once', OWN: 'too' };
    expect(await value(code, { env })).toBe('1000 /home/user for once too');
    expect(await value(code)).toBe('1000 /home/user at create -');
  });

  test('imports a module from its directory', async () => {
    await box.writeFile('mine.py', 'V = 5');
    expect(await value('import mine; mine.V')).toBe('5');
  });

  test('gives a table as HTML and as data, and a dictionary as JSON', async () => {
    const code = `import pandas as pd
display({'a': [1, None]})
pd.DataFrame({'n': [1.5, None], 'day': pd.to_datetime(['2020-01-02', None])})`;
    expect((await box.runCode(code)).results).toMatchObject([
      { isMain: false, json: { a: [1, null] } },
      {
        isMain: true,
        html: expect.stringContaining('<table'),
        data: { n: [1.5, null], day: ['2020-01-02T00:00:00', null] },
      },
    ]);
  });

  test('gives a figure as a PNG and as its numbers', async () => {
    const code = `import matplotlib.pyplot as plt
plt.bar(['a', 'b'], [3, 4], label='sold'); plt.ylabel('Mass (kg)'); plt.show()`;
    const [figure, ...others] = (await box.runCode(code)).results;
    expect(others).toEqual([]);
    expect(figure!.png!.toString('hex', 0, 8)).toBe(PNG_MAGIC);
    expect(figure!.chart).toMatchObject({
      type: 'bar',
      y_unit: 'kg',
      elements: [
        { label: 'a', value: 3, group: 'sold' },
        { label: 'b', value: 4, group: 'sold' },
      ],
    });
  });

  test('gives an exception with a plain traceback', async () => {
    const { error } = await box.runCode('def halve(n):\n  return n / 0\nhalve(1)');
    expect(error).toMatchObject({ name: 'ZeroDivisionError', value: 'division by zero' });
    expect(error!.traceback).toContain('return n / 0');
    expect(error!.traceback).not.toContain('\x1b');
  });

  test('is interrupted when its caller goes away', async () => {
    await abandon('import time; print("begun", flush=True); time.sleep(1e6); kept = 0');
    expect(await value('kept')).toBe('41');
  });
});

describe('bash', () => {
  test('keeps its state, has the variables, and reports a failure', async () => {
    await box.runCode('cd /tmp; kept=41', BASH);
    const code = 'echo $(whoami) $PWD $kept $GIVEN $(printenv OWN); printf é >&2; (exit 3)';
    expect(await box.runCode(code, { ...BASH, env: { OWN: "it's" } })).toMatchObject({
      stdout: "user /tmp 41 at create it's\n",
      stderr: 'é',
      error: { name: 'ExitStatus', value: '3' },
    });
    expect(await box.runCode('echo "$OWN"', BASH)).toMatchObject({ stdout: '\n', error: null });
  });

  test('is interrupted when its caller goes away', async () => {
    await abandon('echo begun; while :; do sleep 1000; done; kept=0', BASH);
    expect((await box.runCode('echo $kept', BASH)).stdout).toBe('41\n');
  });

  test('starts again after its process has ended, and says so', async () => {
    expect((await box.runCode('kill -9 $$', BASH)).error).toMatchObject({ name: 'ContextEnded' });
    const { stdout, stderr } = await box.runCode('echo "$kept"', BASH);
    expect([stdout, stderr]).toEqual(['\n', expect.stringContaining('without its state')]);
  });
});

describe('the service', () => {
  test('makes, lists, restarts and deletes contexts', async () => {
    const context = await box.context.create({ ...BASH, cwd: '/var' });
    expect(await box.context.list()).toEqual([
      { id: expect.any(String), language: 'python', cwd: '/home/user' },
      { id: expect.any(String), language: 'bash', cwd: '/home/user' },
      { id: context.id, language: 'bash', cwd: '/var' },
    ]);
    const running = box.streamCode('mine=1; cd /; echo begun; sleep 1000', { context });
    await running.next();
    await box.context.restart(context);
    expect((await running.next()).value).toMatchObject({ error: { name: 'ContextEnded' } });
    await running.return();
    expect((await box.runCode('echo $PWD $mine', { context })).stdout).toBe('/var\n');
    await box.context.delete(context);
    await expect(box.runCode('', { context })).rejects.toMatchObject({ code: 'not_found' });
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
    expect(await post(path, body)).toEqual({ status: 400, text: expect.stringMatching(message) });
  });
});

describe('clones', () => {
  const IMPORTS = 'import random, numpy as np\n';
  const draw = async (from: SandboxHandle, sources: string[]) =>
    (await from.runCode(`${IMPORTS}[${sources.map((each) => `${each}.random()`)}]`)).results[0]!
      .json as number[];

  test('that are created draw different numbers, unless they are given a seed', async () => {
    const [other, seeded] = await Promise.all([create(), create({ OFFSHOOT_SEED: '7' })]);
    const drawn = await Promise.all(
      [box, other, seeded].map((each) => draw(each, ['random', 'np.random'])),
    );
    expect(new Set(drawn.flat()).size).toBe(6);
    expect(drawn[2]).toEqual(await draw(box, ['random.Random(7)', 'np.random.RandomState(7)']));
    for (const each of [other, seeded]) await each.delete();
  });

  test('keep their variables through a pause and a fork, and share only what was seeded', async () => {
    await value(`${IMPORTS}np.random.seed(1)
fresh = [np.random.default_rng(), random.Random()]; seeded = np.random.default_rng(1)
for _ in range(100): np.random.default_rng()`);
    await box.pause();
    await box.resume();
    const [fork] = await box.fork({ count: 1 });
    const sources = ['random', 'fresh[0]', 'fresh[1]', 'np.random', 'seeded'];
    const [ours, theirs] = await Promise.all([draw(box, sources), draw(fork, sources)]);
    expect(ours.map((each, at) => each === theirs[at])).toEqual([false, false, false, true, true]);
    expect(await value(`f"{kept} {os.environ['OFFSHOOT_SANDBOX_ID']}"`, {}, fork)).toBe(
      `41 ${fork.id}`,
    );
  });
});

describe("E2B's code interpreter SDKs", () => {
  const PATIENT = { timeoutMs: 0, requestTimeoutMs: 0 };
  let sandbox: Sandbox;

  beforeAll(async () => {
    for (const [name, text] of Object.entries(stack.variables)) vi.stubEnv(name, text);
    sandbox = await Sandbox.create({
      envs: { WHO: 'é' },
      timeoutMs: 3600_000,
      requestTimeoutMs: 0,
    });
  });
  afterAll(() => vi.unstubAllEnvs());

  test('run code from JavaScript, in the template that they ask for by default', async () => {
    const code = `import os, pandas as pd
print(os.environ['WHO'], os.environ['ONE']); frame = pd.DataFrame({'a': [1, 4]}); frame`;
    const { logs, results } = await sandbox.runCode(code, { ...PATIENT, envs: { ONE: '1' } });
    expect(logs.stdout.join('')).toBe('é 1\n');
    expect(results).toMatchObject([{ isMainResult: true, data: { a: [1, 4] } }]);
    await expect(sandbox.runCode('1', { ...PATIENT, language: 'r' })).rejects.toThrow(
      /^400 .*language/,
    );
  });

  test('interrupt code at their own time limit', async () => {
    const endless = sandbox.runCode('import time; time.sleep(1e6)', { timeoutMs: 1000 });
    await expect(endless).rejects.toThrow(/timed out/i);
    expect((await sandbox.runCode('len(frame)', PATIENT)).text).toBe('2');
  });

  test('read a chart from Python', async () => {
    const program = `import sys
from e2b_code_interpreter import Sandbox
ran = Sandbox.connect(sys.argv[1]).run_code('frame.plot(title="T");', timeout=0)
chart = ran.results[0].chart
print(type(chart).__name__, chart.title, chart.elements[0].points)`;
    expect(await runPython(stack, '-c', program, sandbox.sandboxId)).toBe(
      'LineChart T [(0.0, 1.0), (1.0, 4.0)]\n',
    );
  });
});

describeClients(() => ({ stack, id: box.id }));
