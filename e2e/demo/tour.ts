import type { Client } from '@offshoot/sdk';

const FORKS = ['red', 'green', 'blue'];

/** Keeps its list in memory alone. Each connection may add a word, and is told the whole list. */
const NOTEBOOK = `import os, socket
words = []
server = socket.create_server(("127.0.0.1", 7000))
print("listening", flush=True)
while True:
    peer, _ = server.accept()
    with peer, peer.makefile("rw") as stream:
        words += stream.readline().split()
        print("pid", os.getpid(), "remembers", *words, file=stream)
`;
/** Tells the notebook `$WORD`, if that is set, and prints its answer. */
const ASK = 'exec 3<>/dev/tcp/127.0.0.1/7000; echo "$WORD" >&3; read -r line <&3; echo "$line"';

export type Timings = [step: string, ms: number][];

/** The main job. Every claim that it prints, it has checked. */
export async function tour(client: Client, signal: AbortSignal): Promise<Timings> {
  const timings: Timings = [];
  const call: Client['call'] = (name, request) => client.call(name, request, { signal });

  async function timed<T>(step: string, work: () => Promise<T>): Promise<T> {
    const started = performance.now();
    const result = await work();
    timings.push([step, performance.now() - started]);
    return result;
  }

  async function sh(id: string, script: string, env?: Record<string, string>): Promise<string> {
    const result = await call('sandbox.exec', { id, script, env });
    if (result.exitCode === 0) return result.stdout.trim();
    throw new Error(`"${script}" failed (${result.outcome}): ${result.stderr}`);
  }

  const write = (id: string, WORD: string) => sh(id, `echo "$WORD" >>notes.txt; ${ASK}`, { WORD });

  async function expectState(who: string, id: string, pid: number | null, words: string[]) {
    const found = await sh(id, `${ASK}; echo notes.txt holds $(<notes.txt)`);
    const wanted = `pid ${pid} remembers ${words.join(' ')}\nnotes.txt holds ${words.join(' ')}`;
    if (found !== wanted) throw new Error(`${who} should say "${wanted}", but says "${found}"`);
    console.log(`   ${who.padEnd(8)}${found.replace('\n', '; ')}`);
  }

  console.log('\n1. Start a sandbox. The first on a stack boots Linux; later ones restore that.');
  const create = () => call('sandbox.create', { template: 'base' });
  const first = await timed('first create, with the boot', create);
  await call('sandbox.delete', { id: first.id });
  const { id } = await timed('create', create);
  console.log(`   ${id} runs ${await timed('first command', () => sh(id, 'uname -sr'))}`);
  await timed('second command', () => sh(id, 'uname -sr'));

  console.log('\n2. Work in it: write a file, and start a process that keeps a list in memory.');
  await call('file.write', { id, path: 'notebook.py', data: NOTEBOOK });
  const { commandId, pid } = await call('command.start', { id, argv: ['python3', 'notebook.py'] });
  for await (const event of client.follow({ id, commandId }, { signal })) {
    if (event.type === 'output' && event.stream === 'stdout') break;
    if (event.type === 'exit') throw new Error('the background process ended');
  }
  await write(id, 'seed');
  await expectState('parent', id, pid, ['seed']);

  console.log(
    `\n3. Fork it ${FORKS.length} times. Each copy has the process, and goes its own way.`,
  );
  const { sandboxes } = await timed(`fork into ${FORKS.length}`, () =>
    call('sandbox.fork', { id, count: FORKS.length }),
  );
  const forks = sandboxes.map((fork, index) => ({ id: fork.id, word: FORKS[index] ?? '' }));
  await Promise.all(forks.map((fork) => write(fork.id, fork.word)));
  for (const [index, fork] of forks.entries()) {
    await expectState(`fork ${index + 1}`, fork.id, pid, ['seed', fork.word]);
  }
  await expectState('parent', id, pid, ['seed']);

  console.log('\n4. Pause the parent, which ends its VM, and resume it.');
  await write(id, 'nap');
  const paused = await timed('pause', () => call('sandbox.pause', { id }));
  console.log(`   ${id} is ${paused.state}, as snapshot ${paused.snapshotId}`);
  const resumed = await timed('resume', () => call('sandbox.resume', { id }));
  console.log(`   ${id} is ${resumed.state}`);
  await expectState('parent', id, pid, ['seed', 'nap']);
  return timings;
}
