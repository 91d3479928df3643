import { nodeStatus, noSuch, type NodeStatus } from '@offshoot/contracts';
import * as z from 'zod';
import { keys } from './keys';
import { luaKey, type Scripts } from './scripts';

/** A cluster of up to this many nodes is its own sample. */
const SMALL_CLUSTER = 16;
const RANDOM_SAMPLES = 6;
const WARM_SAMPLES = 3;
const CENSUS_KEPT_MS = 500;

const VIEW = `
local listened = listenedMs()
local function view(id)
  local node = redis.call('HMGET', ${luaKey(keys.node, 'id')},
    'record', 'seenMs', 'leftMs', 'spareMib', 'cordoned', 'doubts')
  if not node[1] then return nil end
  return '[' .. node[1] .. ',' .. cjson.encode({
    seenMs = tonumber(node[2]), leftMs = tonumber(node[3]), spareMib = tonumber(node[4]),
    cordoned = node[5] ~= false, doubts = tonumber(node[6]),
    unheard = isUnheard(node[2]), listenedMs = listened, dead = isDead(id),
    guests = redis.call('SCARD', ${luaKey(keys.guests, 'id')}),
    starting = redis.call('SCARD', ${luaKey(keys.starting, 'id')}),
    warm = input.warmKey ~= nil and redis.call('SISMEMBER', ${luaKey(keys.warm, 'input.warmKey')}, id) == 1,
  }) .. ']'
end
local views, seen = {}, {}
local function add(ids)
  for _, id in ipairs(ids) do
    if not seen[id] then views[#views + 1] = view(id) end
    seen[id] = true
  end
end
add(input.ids)
local whole = input.all or (input.sample and redis.call('SCARD', '${keys.nodeIds}') <= ${SMALL_CLUSTER})
if whole then
  add(redis.call('SMEMBERS', '${keys.nodeIds}'))
elseif input.sample then
  add(redis.call('SRANDMEMBER', '${keys.nodeIds}', ${RANDOM_SAMPLES}))
  if input.warmKey then add(redis.call('SRANDMEMBER', ${luaKey(keys.warm, 'input.warmKey')}, ${WARM_SAMPLES})) end
end
return {whole and 1 or 0, views}`;

const CORDON = `
if redis.call('EXISTS', input.key) == 0 then return end
if input.on then redis.call('HSET', input.key, 'cordoned', 1) else redis.call('HDEL', input.key, 'cordoned') end`;

const DOUBT = `
if redis.call('EXISTS', input.key) == 1 then redis.call('HINCRBY', input.key, 'doubts', 1) end
redis.call('ZADD', '${keys.agenda}', now, 'node ' .. input.id)`;

/** The next heartbeat enters the node's job again, for when its lease would end. */
const CHECKED = `
local doubts, expiresMs = unpack(redis.call('HMGET', input.key, 'doubts', 'expiresMs'))
if input.dead then
  if not isDead(input.id) then return end
  if expiresMs then redis.call('HSET', input.key, 'mourned', 1) end
  redis.call('ZREM', '${keys.agenda}', 'node ' .. input.id)
elseif expiresMs and tonumber(doubts) == input.doubts then
  redis.call('HDEL', input.key, 'doubts')
  redis.call('ZADD', '${keys.agenda}', expiresMs, 'node ' .. input.id)
end`;

/** A node that is not known counts as dead, so one that may still run a guest must stay known. */
const FORGET = `
local id = input.id
local state, seenMs, warm = unpack(redis.call('HMGET', input.key, 'state', 'seenMs', 'warm'))
if not state then return 1 end
if state ~= 'down' and not isUnheard(seenMs) then return 0 end
if not isDead(id) and redis.call('SCARD', ${luaKey(keys.guests, 'id')}) > 0 then return 0 end
for each in string.gmatch(warm or '', '%S+') do redis.call('SREM', ${luaKey(keys.warm, 'each')}, id) end
redis.call('DEL', input.key)
redis.call('SREM', '${keys.nodeIds}', id)
redis.call('ZADD', '${keys.agenda}', now, 'node ' .. id)
return 1`;

/** A stored format. */
const nodeRecord = z.object({ version: z.literal(2), status: nodeStatus, url: z.string() });

const standing = z.object({
  /** When its last heartbeat came, and the last one before its latest return. */
  seenMs: z.number(),
  leftMs: z.number().optional(),
  /** The memory that it has available beyond its reserve. */
  spareMib: z.number(),
  cordoned: z.boolean(),
  doubts: z.number().optional(),
  unheard: z.boolean(),
  listenedMs: z.number(),
  /** Its lease and the margin are out, so it runs no guest. */
  dead: z.boolean(),
  /** By the records, which unlike a heartbeat count every replica's starts in flight. */
  guests: z.number(),
  starting: z.number(),
  /** It has the image that was asked about. */
  warm: z.boolean(),
});
const view = z.tuple([nodeRecord, standing]);

export interface Node extends z.infer<typeof standing> {
  id: string;
  url: string;
  status: NodeStatus;
  /** It has not been heard although it could have been, so a call to it would only wait. */
  silent: boolean;
}

/** The nodes, as their heartbeats describe them. */
export class Nodes {
  private lastCensus: { atMs: number; nodes: Promise<Node[]> } | undefined;

  constructor(private readonly scripts: Scripts) {}

  /** Undefined for a node that was removed, which counts as dead. */
  async find(id: string): Promise<Node | undefined> {
    return (await this.view({ ids: [id] })).nodes[0];
  }

  async get(id: string): Promise<Node> {
    const node = await this.find(id);
    if (node) return node;
    throw noSuch('node', id);
  }

  async isDead(id: string): Promise<boolean> {
    return (await this.find(id))?.dead ?? true;
  }

  async all(): Promise<Node[]> {
    const { nodes } = await this.view({ ids: [], all: true });
    return nodes.sort((a, b) => a.id.localeCompare(b.id, 'en', { numeric: true }));
  }

  /** Like `all`, but a little stale, so that many callers share its cost. */
  census(): Promise<Node[]> {
    const atMs = performance.now();
    if (!this.lastCensus || atMs - this.lastCensus.atMs > CENSUS_KEPT_MS) {
      this.lastCensus = { atMs, nodes: this.all() };
    }
    return this.lastCensus.nodes;
  }

  /** The nodes of `ids`, a few that have the image, and a few at random. `whole` if that is all. */
  sample(ids: string[], warmKey: string | null) {
    return this.view({ ids, sample: true, warmKey: warmKey ?? undefined });
  }

  async cordon(id: string, on: boolean): Promise<void> {
    await this.scripts.run(CORDON, { key: keys.node(id), on });
  }

  /** Has upkeep check the node's guests against the records, as soon as it answers. */
  async doubt(id: string): Promise<void> {
    await this.scripts.run(DOUBT, { key: keys.node(id), id });
  }

  /** Notes that the records match the node as it was seen, unless it has changed since. */
  async checked(id: string, { dead, doubts }: Pick<Node, 'dead' | 'doubts'>): Promise<void> {
    await this.scripts.run(CHECKED, { key: keys.node(id), id, dead, doubts });
  }

  /** False if the node is up, or may still run a sandbox. */
  async forget(id: string): Promise<boolean> {
    return (await this.scripts.run(FORGET, { key: keys.node(id), id })) === 1;
  }

  private async view(input: { ids: string[]; all?: true; sample?: true; warmKey?: string }) {
    const [whole, views] = await this.scripts.run<[number, string[]]>(VIEW, input);
    const nodes = views.map((json): Node => {
      const [{ status, url }, node] = view.parse(JSON.parse(json));
      if (node.unheard) status.state = 'down';
      else if (node.cordoned && status.state === 'ready') status.state = 'draining';
      const silent = node.unheard && node.listenedMs > this.scripts.limits.outageMs;
      return { ...node, id: status.id, url, status, silent };
    });
    return { nodes, whole: whole === 1 };
  }
}
