import { posix } from 'node:path';
import { noSuch, OffshootError } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import * as z from 'zod';
import { inRedis } from '../../access/places';
import { ifThere } from '../failures';
import type { Method, Rpc } from './connect';
import { entryOf } from './entries';
import { folderAt, path } from './filesystem';

const KEPT_SECONDS = 7 * 24 * 3600;

/** A stored format, for a watch that is polled: the protocol has the server keep its place. */
const storedWatch = z.object({
  version: z.literal(1),
  watchId: z.string(),
  root: z.string(),
  includeEntry: z.boolean(),
  offset: z.number(),
});
type Watch = z.infer<typeof storedWatch>;

async function start(rpc: Rpc): Promise<Watch> {
  const flag = z.boolean().default(false);
  // No mount is refused, so `allowNetworkMounts` has nothing to lift.
  const { recursive, includeEntry, ...wanted } = rpc.message(
    z.strictObject({ path, recursive: flag, includeEntry: flag, allowNetworkMounts: flag }),
  );
  const root = await folderAt(rpc, wanted.path);
  const { watchId } = await rpc.call('watch.start', { id: rpc.id, path: root, recursive });
  return { version: 1, watchId, root, includeEntry, offset: 0 };
}

/** Moves the watch's place on. */
async function read({ call, id }: Rpc, watch: Watch, waitMs: number) {
  const { watchId, offset, root, includeEntry } = watch;
  const page = await call('watch.read', { id, watchId, offset, waitMs });
  if (page.dropped) throw new OffshootError('corrupt', 'events came faster than they were read');
  watch.offset = page.next;
  const events = [];
  for (const { type, path } of page.events) {
    const isThere = includeEntry && type !== 'remove' && type !== 'rename';
    const entry = isThere ? await ifThere(call('file.stat', { id, path })) : undefined;
    const name = posix.relative(root, path);
    events.push({ name, type: `EVENT_TYPE_${type.toUpperCase()}`, entry: entry && entryOf(entry) });
  }
  return events;
}

export function watchMethods(redis: Redis): Record<string, Method> {
  const save = ({ id }: Rpc, watch: Watch) =>
    viaRedis(
      redis.set(inRedis.e2bWatch(id, watch.watchId), JSON.stringify(watch), 'EX', KEPT_SECONDS),
    );

  async function load({ id, message }: Rpc): Promise<Watch> {
    const { watcherId } = message(z.strictObject({ watcherId: z.string().max(256) }));
    const found = await viaRedis(redis.get(inRedis.e2bWatch(id, watcherId)));
    if (found !== null) return storedWatch.parse(JSON.parse(found));
    throw noSuch('watcher', watcherId);
  }

  return {
    WatchDir: {
      async *stream(rpc) {
        const watch = await start(rpc);
        try {
          yield { start: {} };
          for (;;) {
            // A guest has few watches, so one whose client has gone must be noticed soon.
            const events = await read(rpc, watch, Math.min(rpc.waitMs, 2000));
            for (const filesystem of events) yield { filesystem };
            if (events.length === 0) yield { keepalive: {} };
          }
        } finally {
          // The sandbox may be gone, and a watch that is not read gives way to others.
          await rpc
            .call('watch.stop', { id: rpc.id, watchId: watch.watchId })
            .catch(() => undefined);
        }
      },
    },

    async CreateWatcher(rpc) {
      const watch = await start(rpc);
      await save(rpc, watch);
      return { watcherId: watch.watchId };
    },

    async GetWatcherEvents(rpc) {
      const watch = await load(rpc);
      const events = await read(rpc, watch, 0);
      if (events.length > 0) await save(rpc, watch);
      return { events };
    },

    async RemoveWatcher(rpc) {
      const { watchId } = await load(rpc);
      await rpc.call('watch.stop', { id: rpc.id, watchId });
      await viaRedis(redis.del(inRedis.e2bWatch(rpc.id, watchId)));
      return {};
    },
  };
}
