import { truncateSync, writeFileSync } from 'node:fs';
import { bareExec } from './exec';
import { hello } from './floor/bare-vm';
import { compare, median, timed, uploaded, type Bench, type Row } from './measure';
import { Profile } from './profile';

const MAX_ROUNDS = 5;
const [USED_MIB, DIRTY_MIB] = [1024, 16];

/** Writes to every page of the first N MiB of a file in memory, and makes it if it is missing. */
const WRITER = `import mmap, os, sys
path, size = "/dev/shm/used", ${USED_MIB} << 20
if not os.path.exists(path):
    os.system("mount -o remount,size=90% /dev/shm")
    block = os.urandom(1 << 20)
    with open(path, "wb") as file:
        for _ in range(${USED_MIB}): file.write(block)
pages = int(sys.argv[1]) << 8
memoryview(mmap.mmap(os.open(path, os.O_RDWR), size))[:pages << 12:4096] = os.urandom(pages)`;
const writing = (mib: number) => ['python3', '-c', WRITER, `${mib}`];

/** The guest has written all of its 1 GiB since it was restored, been captured, and then written 16 MiB. */
export async function pause({ stack, floor, traces, rounds, onEnd }: Bench): Promise<Row> {
  const { client } = stack;
  const write = async (id: string, mib: number) => {
    const ran = await client.call('sandbox.exec', {
      id,
      argv: writing(mib),
      user: 'root',
      timeoutMs: 3600_000,
    });
    if (ran.exitCode !== 0) throw new Error(`the writer failed: ${ran.stderr}`);
  };
  const create = () => stack.create({ memoryMib: 2 * USED_MIB, timeoutMs: null });
  const { snapshotId } = await client.call('sandbox.pause', { id: await create() });
  const snapshot = await floor.flatten(snapshotId ?? '');
  const saved = `${snapshot.memory}.saved`;
  writeFileSync(saved, '');
  const vm = await floor.spawn(snapshot, saved);
  onEnd(() => vm.end().then(() => floor.remove(snapshot.memory, saved)));
  await vm.restore(snapshot.deviceState);
  await hello(vm, true, 'root');

  const profile = new Profile(traces);
  const againMs: number[] = [];
  const ours = async () => {
    await stack.deleteAll();
    const id = await create();
    await write(id, 1);
    await client.call('sandbox.snapshot', { id, name: 'used' });
    await uploaded({ stack });
    await write(id, DIRTY_MIB);
    const { ms } = await timed(() => client.call('sandbox.pause', { id }, profile.next()));
    await client.call('sandbox.resume', { id });
    await write(id, DIRTY_MIB);
    againMs.push((await timed(() => client.call('sandbox.pause', { id }))).ms);
    await client.call('template.delete', { name: 'used' });
    return ms;
  };
  const baseline = async () => {
    await bareExec(vm, writing(DIRTY_MIB));
    truncateSync(saved);
    return (await timed(() => vm.saveWhole())).ms;
  };
  const row = await compare(Math.min(rounds, MAX_ROUNDS), ours, baseline);
  const again = `the next pause, after a resume and 16 MiB more: ${median(againMs).toFixed(1)} ms`;
  return { ...row, notes: [profile.describe(['guest stall', 'keep snapshot']), again] };
}
