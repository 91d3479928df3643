import { OffshootError } from '@offshoot/contracts';
import * as z from 'zod';
import { ifThere } from '../failures';
import { listAll } from '../guest-files';
import type { Method, Rpc } from './connect';
import { entryOf } from './entries';

const MAX_DEPTH = 256;

/** Protobuf's JSON leaves an empty one out. */
export const path = z.string().default('');

function fileOf({ id, user, message }: Rpc) {
  return { id, user, ...message(z.strictObject({ path })) };
}

/** Throws unless there is a folder, or a link to one. */
export async function folderAt({ call, id, user }: Rpc, path: string): Promise<string> {
  const found = await call('file.stat', { id, user, path, follow: true });
  if (found.type === 'directory') return found.path;
  throw new OffshootError('invalid_request', `${found.path} is not a directory`);
}

export const filesystemMethods: Record<string, Method> = {
  Stat: async (rpc) => ({ entry: entryOf(await rpc.call('file.stat', fileOf(rpc))) }),

  async MakeDir(rpc) {
    const made = await rpc.call('file.mkdir', fileOf(rpc));
    if (made.created) return { entry: entryOf(made) };
    throw new OffshootError('already_exists', `${made.path} already exists`);
  },

  async Move({ call, id, user, message }) {
    const { source: from, destination: to } = message(
      z.strictObject({ source: path, destination: path }),
    );
    return { entry: entryOf(await call('file.move', { id, user, from, to })) };
  },

  async Remove(rpc) {
    const { call, id } = rpc;
    // A sandbox that is gone is `not_found` too, and must not pass for a success.
    const removed = await ifThere(call('file.remove', { ...fileOf(rpc), recursive: true }));
    if (!removed) await call('file.stat', { id, path: '/' });
    return {};
  },

  async ListDir(rpc) {
    const { call, id, user } = rpc;
    const wanted = rpc.message(z.strictObject({ path, depth: z.int().min(0).default(1) }));
    const depth = Math.min(wanted.depth || 1, MAX_DEPTH);
    const entries = await listAll(call, {
      id,
      user,
      depth,
      path: await folderAt(rpc, wanted.path),
    });
    return { entries: entries.map(entryOf) };
  },
};
