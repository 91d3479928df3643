// The first owner of the guests that the VMM contract adopts. It reads a snapshot on stdin, leaves
// guests of it in awkward states, prints what their heir must know, and waits to be killed.
import { json } from 'node:stream/consumers';
import { Rig, type Guest, type GuestRecord, type SavedGuest } from './rig';

interface Left {
  record: GuestRecord;
  sums: Record<'committed' | 'abandoned' | 'onDisk', string>;
}

export interface Legacy {
  /** It floods its console, and has been sent half a frame. */
  busy: Left;
  /** It is stopped in a capture, and its sealed top is unfinished. */
  stalled: Left;
  doomed: Pick<Left, 'record'>;
}

const saved = (await json(process.stdin)) as Omit<SavedGuest, 'deviceState'> & {
  deviceState: { data: number[] };
};
const template = { ...saved, deviceState: Buffer.from(saved.deviceState.data) };
const rig = await Rig.start({ dir: process.argv[2] ?? '', blockd: 'startLingering' });

async function work(guest: Guest): Promise<Left> {
  const fill = (path: string) => guest.sh(`head -c 1M /dev/urandom >${path}; sync; cksum <${path}`);
  const committed = await fill('/dev/shm/committed');
  await guest.capture();
  const abandoned = await fill('/dev/shm/abandoned');
  await guest.capture({ commit: false });
  return { sums: { committed, abandoned, onDisk: await fill('/on-disk') }, record: guest.record };
}

const [busy, stalled] = [await rig.restore(template), await rig.restore(template)];
const legacy: Legacy = {
  busy: await work(busy),
  stalled: await work(stalled),
  doomed: { record: (await rig.restore(template)).record },
};
export const empty = await rig.driver.spawn(template.shape);

await stalled.agent.call('freeze', {});
await stalled.vm.freeze({ base: legacy.stalled.record.layers.memory, out: rig.newLayer() });
await rig.blockd.seal(stalled.served.disk.id, rig.newLayer());

await busy.sh('seq 15000 >/dev/console 2>&1 &');
const channel = await busy.vm.connect();
await new Promise((sent) => channel.write(Buffer.from('c0ff000000000000007b22c1', 'hex'), sent));

console.log(JSON.stringify(legacy));
