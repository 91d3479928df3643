import { compare, median, quiet, type Bench, type Row } from './measure';
import { Profile } from './profile';

/** Fills a buffer with random bytes, and on each line of input writes that many MiB of it directly. */
const WRITER = `import mmap, os, sys
block = mmap.mmap(-1, 4 << 20); block.write(os.urandom(len(block))); view = memoryview(block)
disk = os.open("/home/user/data", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
print(flush=True)
for line in sys.stdin:
    for n in range(int(line)): assert os.write(disk, view[n % 4 << 20:][:1 << 20]) == 1 << 20
    print(flush=True)`;

/** The stall runs from the request to freeze the guest's programs until it says that they run again. */
export async function captureDisk({ stack, traces, rounds }: Bench): Promise<Row> {
  const { client } = stack;
  const source = await stack.create();
  const { commandId } = await client.call('command.start', {
    id: source,
    argv: ['python3', '-c', WRITER],
    openStdin: true,
  });
  async function printed(id: string, stdoutOffset: number): Promise<void> {
    for (;;) {
      const { stdout, stderr, exit } = await client.call('command.read', {
        id,
        commandId,
        stdoutOffset,
        waitMs: 60_000,
      });
      if (exit) throw new Error(`the writer ended: ${atob(stderr.data)}`);
      if (stdout.next > stdoutOffset) return;
    }
  }
  await printed(source, 0);
  await client.call('sandbox.snapshot', { id: source, name: 'writer' });

  const side = (mib: number) => {
    const profile = new Profile(traces);
    const acknowledgedMs: number[] = [];
    const run = async () => {
      await stack.deleteAll();
      const id = await stack.create({ template: 'writer' });
      await quiet();
      await client.call('command.write', { id, commandId, data: `${mib}\n` });
      await printed(id, 1);
      const start = performance.now();
      await client.call('sandbox.snapshot', { id, name: 'written' }, profile.next());
      acknowledgedMs.push(performance.now() - start);
      await client.call('template.delete', { name: 'written' });
      return profile.latest('guest stall');
    };
    return { run, acknowledged: () => `${median(acknowledgedMs.slice(1)).toFixed(1)} ms` };
  };
  const [large, small] = [side(1024), side(1)];
  const row = await compare(rounds, large.run, small.run);
  await client.call('template.delete', { name: 'writer' });
  const note = `until acknowledged: ${large.acknowledged()} after 1 GiB, ${small.acknowledged()} after 1 MiB`;
  return { ...row, notes: [...row.notes, note] };
}
