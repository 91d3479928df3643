import { setTimeout as sleep } from 'node:timers/promises';
import { OffshootError, sharedBoot, type SharedBoot } from '@offshoot/contracts';
import { imageMark } from './images';
import { digestsOf } from './objects';
import { inTurn, type Parts } from './parts';
import { script } from './redis-index';
import { retain } from './retain';

/** A node that stops renewing its claim on a boot loses it after this long. */
const CLAIM_MS = 15_000;
const MAX_WAIT_MS = 3600_000;
const POLL_MS = 100;

export const bootObjectKey = (key: string) => `boots/${key}.json`;

/** `boots` scores each key with the time of its last use. */
const USE = `
local function use(key)
  local record = call('HGET', 'boot:' .. key, 'record')
  if record then call('ZADD', 'boots', now, key) end
  return record
end
`;
const FIND = script(`${USE} return use(ARGV[1])`);
const CLAIM = script(`${USE}
local key, nodeId, claimMs, damagedId = unpack(ARGV)
local holder = call('GET', 'claim:' .. key)
if holder and holder ~= nodeId then return 'wait' end
local id = call('HGET', 'boot:' .. key, 'id')
if not holder and id and id ~= damagedId then return use(key) end
call('SET', 'claim:' .. key, nodeId, 'PX', claimMs)`);
const GIVE_UP = script(`
if call('GET', 'claim:' .. ARGV[1]) == ARGV[2] then call('DEL', 'claim:' .. ARGV[1]) end`);
const PUT = script(`
local key, object, id, record, roots, images, memory = unpack(ARGV)
if call('HGET', 'boot:' .. key, 'id') ~= id then call('ZADD', 'boots', now, key) end
call('HSET', 'boot:' .. key, 'id', id, 'record', record, 'images', images, 'memory', memory)
call('HDEL', 'unreadable', object)
setRoots(object, roots)`);

interface Claimant {
  key: string;
  nodeId: string;
}

const parse = (record: string | null) =>
  record === null ? null : sharedBoot.parse(JSON.parse(record));

const blobsOf = ({ manifest, startup }: SharedBoot) => [
  ...digestsOf(manifest),
  ...(startup ? [startup.pack.blob.digest] : []),
];

/**
 * The cluster's boot snapshots, and which node is making each that is missing. Claims only save
 * work: if one is forgotten, two nodes boot the same image, and the later snapshot stays. The index
 * holds whole records, so that a create needs no object store.
 */
export class Boots {
  constructor(
    private readonly parts: Parts,
    private readonly claimMs = CLAIM_MS * parts.options.timeoutScale,
  ) {}

  async find(key: string): Promise<SharedBoot | null> {
    return parse(await this.parts.index.run<string | null>(FIND, key));
  }

  /** Null if the caller is to boot it. */
  async claim({ key, nodeId }: Claimant, damagedId = ''): Promise<SharedBoot | null> {
    const { index, options } = this.parts;
    const deadline = performance.now() + MAX_WAIT_MS * options.timeoutScale;
    while (performance.now() < deadline) {
      const reply = await index.run<string | null>(CLAIM, key, nodeId, this.claimMs, damagedId);
      if (reply !== 'wait') return parse(reply);
      await sleep(POLL_MS);
    }
    throw new OffshootError('unavailable', 'another node is still booting the image');
  }

  async settle({ key, nodeId }: Claimant, boot: SharedBoot | null): Promise<void> {
    const { store, index } = this.parts;
    if (!boot) return void (await index.run(GIVE_UP, key, nodeId));
    await inTurn(this.parts, `boot:${key}`, async () => {
      await retain(this.parts, blobsOf(boot));
      await index.command('HDEL', 'checked', bootObjectKey(key));
      await store.put(bootObjectKey(key), Buffer.from(JSON.stringify(boot)));
      await this.enter(key, boot);
      await index.command('DEL', `claim:${key}`);
    });
  }

  /** Indexes a record that the bucket has. */
  async enter(key: string, boot: SharedBoot): Promise<void> {
    const { id, disk, memory } = boot.manifest;
    // Where a record does not say which layer is its image's top, any may be.
    const tops = boot.imageTop ? [boot.imageTop] : disk.flatMap(({ digest }) => digest ?? []);
    await this.parts.index.run(
      PUT,
      ...[key, bootObjectKey(key), id, JSON.stringify(boot), blobsOf(boot).join(' ')],
      ...[tops.map(imageMark).join(' '), memory.at(-1)?.digest ?? ''],
    );
  }
}
