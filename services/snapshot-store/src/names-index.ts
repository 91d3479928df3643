import { snapshotManifest, template, type Template } from '@offshoot/contracts';
import { DISCARD } from './catalogue';
import type { ListedSnapshot } from './describe';
import { imageKey, namedImage, rootsOfImage, type NamedImage } from './images';
import { script, type RedisIndex } from './redis-index';
import { chargeOf } from './storage';

/** For as long as a request can be retried. */
const DELETION_KEPT_MS = 24 * 3600_000;

/** `names:PROJECT` maps a name to an image's record, or to a snapshot's id. */
const LOOKUPS = `
local function isImage(value) return string.sub(value, 1, 1) == '{' end
local function snapshot(project, id)
  local owner, manifest = unpack(call('HMGET', 'snapshot:' .. id, 'project', 'manifest'))
  return owner == project and {manifest, call('SISMEMBER', 'stored', id)}
end
local function named(project, name)
  local value = name and call('HGET', 'names:' .. project, name)
  if not value then return false end
  return isImage(value) and {value} or snapshot(project, value)
end
local function twins(project, id) return 'twins:' .. project .. ':' .. id end
local function removeImage(project, name, key)
  local value = call('HGET', 'names:' .. project, name)
  if not value or not isImage(value) then return end
  call('ZREM', twins(project, call('HGET', 'images', key)), name)
  call('HDEL', 'images', key)
  call('HDEL', 'names:' .. project, name)
  call('ZREM', 'order:' .. project, name)
  forgetObject(key)
end
`;

const FIND = script(`${LOOKUPS}
local project, name, reference = unpack(ARGV)
local own = named(project, name) or snapshot(project, name)
  or named(project, call('ZRANGE', twins(project, name), 0, 0)[1])
return {own, not own and named(project, reference)}`);

const PAGE = script(`${LOOKUPS}
local project, after, limit, maxBytes = unpack(ARGV)
local rows, bytes = {}, 0
for _, name in ipairs(call('ZRANGEBYLEX', 'order:' .. project, '(' .. after, '+', 'LIMIT', 0, limit)) do
  if bytes > tonumber(maxBytes) then return {rows, 1} end
  table.insert(rows, named(project, name))
  bytes = bytes + #rows[#rows][1]
end
return {rows, 0}`);

const PUT_IMAGE = script(`${LOOKUPS}
local project, name, key, id, record, roots, charge = unpack(ARGV)
local before = call('HGET', 'names:' .. project, name)
if before and not isImage(before) then return 0 end
removeImage(project, name, key)
call('HSET', 'names:' .. project, name, record)
call('ZADD', 'order:' .. project, 0, name)
call('ZADD', twins(project, id), 0, name)
call('HSET', 'images', key, id)
call('HDEL', 'unreadable', key)
setRoots(key, roots)
setCharge(key, charge)
return 1`);

const DELETE = script(`${DISCARD}${LOOKUPS}
local project, operationId, described, snapshotId = unpack(ARGV, 1, 4)
if snapshotId ~= '' then discard(snapshotId, true) end
for at = 5, #ARGV, 2 do removeImage(project, ARGV[at], ARGV[at + 1]) end
call('SET', 'deleted-by:' .. operationId, described, 'PX', ${DELETION_KEPT_MS})`);

type Row = [record: string, stored?: number];
export type Named = NamedImage | ListedSnapshot;

const parseRow = ([record, stored]: Row): Named =>
  stored === undefined
    ? namedImage.parse(JSON.parse(record))
    : { ...snapshotManifest.parse(JSON.parse(record)), stored: stored === 1 };

/** The index of each project's names, which snapshots and images share. */
export class NamesIndex {
  constructor(private readonly index: RedisIndex) {}

  /** `own` has `name` as its name or id. Failing that, `pulled` is named `reference`. */
  async find(project: string, name: string, reference = '') {
    const rows = await this.index.run<(Row | null)[]>(FIND, project, name, reference);
    const [own, pulled] = rows.map((row) => (row ? parseRow(row) : undefined));
    return { own, pulled };
  }

  /** In order of name. `cut` means that it stopped short of `limit` for want of room. */
  async page(project: string, after: string, limit: number, maxBytes: number) {
    const [rows, cut] = await this.index.run<[Row[], 0 | 1]>(PAGE, project, after, limit, maxBytes);
    return { named: rows.map(parseRow), cut: cut === 1 };
  }

  /** The first few of `name` and `name:TAG`. */
  async tagsOf(project: string, name: string, limit: number): Promise<string[]> {
    const between = (from: string, to: string) =>
      this.index.command<string[]>('ZRANGEBYLEX', `order:${project}`, from, to, 'LIMIT', 0, limit);
    const ranges = [between(`[${name}`, `[${name}`), between(`[${name}:`, `(${name};`)];
    return (await Promise.all(ranges)).flat();
  }

  namesOfImage(project: string, id: string): Promise<string[]> {
    return this.index.command('ZRANGE', `twins:${project}:${id}`, 0, -1);
  }

  /** False if a snapshot has the name. */
  async putImage(entry: NamedImage): Promise<boolean> {
    const { project, name, id, image } = entry;
    const fields = [imageKey(project, name), id, JSON.stringify(entry), rootsOfImage(image)];
    const charge = chargeOf(project, image.layers);
    return (await this.index.run<number>(PUT_IMAGE, project, name, ...fields, charge)) === 1;
  }

  /** Removes a snapshot or some names of an image, and remembers which operation did. */
  async delete(project: string, operationId: string, deleted: Template, names: string[]) {
    const snapshotId = deleted.kind === 'snapshot' ? deleted.id : '';
    const images = names.flatMap((name) => [name, imageKey(project, name)]);
    const described = JSON.stringify(deleted);
    await this.index.run(DELETE, project, operationId, described, snapshotId, ...images);
  }

  /** What this operation deleted, if it is a retry. */
  async deletedBy(operationId: string): Promise<Template | undefined> {
    const text = await this.index.command<string | null>('GET', `deleted-by:${operationId}`);
    return text === null ? undefined : template.parse(JSON.parse(text));
  }
}
