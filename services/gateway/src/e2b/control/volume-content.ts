import { posix } from 'node:path';
import { OffshootError, type FileEntry } from '@offshoot/contracts';
import { bearerOf } from '@offshoot/service';
import * as z from 'zod';
import { ifThere } from '../failures';
import { listAll, sendFile, writeFile } from '../guest-files';
import { admitToken, type E2bParts } from '../parts';
import { wholeNumber, type Answer, type Asked, type Routes, type TokenRoute } from './route';
import { VolumeGuests, type Mounted } from './volume-guests';
import { volumeSubject } from './volumes';

/** From the volume's root, which `..` never leaves. */
const path = z.string().transform((text) => posix.resolve('/', text));
const creation = {
  path,
  uid: wholeNumber.optional(),
  gid: wholeNumber.optional(),
  mode: wholeNumber.optional(),
  force: z.stringbool().default(false),
};

/** Only the time of the last change of content is known. */
function statOf({ root }: Mounted, entry: FileEntry) {
  const { name, type, sizeBytes: size, mode, uid, gid, symlinkTarget } = entry;
  const mtime = new Date(entry.modifiedMs).toISOString();
  return {
    name,
    path: posix.resolve('/', posix.relative(root, entry.path)),
    type: type === 'other' ? 'unknown' : type,
    size,
    mode,
    uid,
    gid,
    mtime,
    atime: mtime,
    ctime: mtime,
    target: symlinkTarget ?? undefined,
  };
}

const inside = ({ id, root }: Mounted, path: string) => ({
  id,
  path: posix.resolve(root, `.${path}`),
});

export function volumeContentRoutes(parts: E2bParts): Routes {
  const guests = new VolumeGuests(parts);

  /** `plan` reads the request before any guest is started for it. */
  const route = (
    mode: 'write' | 'copy',
    plan: (
      asked: Asked,
    ) => Promise<(at: Mounted) => Promise<Answer>> | ((at: Mounted) => Promise<Answer>),
  ): TokenRoute => ({
    admit: ({ params, headers }) =>
      admitToken(parts, volumeSubject(params.id as string), bearerOf(headers.authorization)),
    handle: async (asked) => guests.use(asked, asked.id, mode, await plan(asked)),
  });

  /** Without `force`, its folder must be there and it must not. */
  const creating = (
    make: (asked: Asked, file: { id: string; path: string }) => Promise<FileEntry>,
  ) =>
    route('write', (asked) => {
      const { path, force, ...change } = asked.query(creation);
      return async (at) => {
        const file = inside(at, path);
        if (!force) {
          await asked.call('file.stat', inside(at, posix.dirname(path)));
          if (await ifThere(asked.call('file.stat', file))) {
            throw new OffshootError('already_exists', `${path} already exists`);
          }
        }
        await make(asked, file);
        return [201, statOf(at, await asked.call('file.change', { ...file, ...change }))];
      };
    });

  return {
    'GET /volumecontent/:id/file': route('copy', (asked) => {
      const query = asked.query({ path });
      return (at) => sendFile(parts, asked, inside(at, query.path));
    }),

    'PUT /volumecontent/:id/file': creating((asked, file) =>
      writeFile(parts, asked, file, asked.request),
    ),

    'GET /volumecontent/:id/dir': route('copy', ({ call, query }) => {
      const { depth, ...of } = query({ path, depth: wholeNumber.optional() });
      return async (at) => {
        const all = await listAll(call, { ...inside(at, of.path), depth });
        return [
          200,
          all.map((entry) => statOf(at, entry)).filter((each) => each.path !== '/lost+found'),
        ];
      };
    }),

    'POST /volumecontent/:id/dir': creating(({ call }, file) => call('file.mkdir', file)),

    'GET /volumecontent/:id/path': route('copy', ({ call, query }) => {
      const of = query({ path });
      return async (at) => [200, statOf(at, await call('file.stat', inside(at, of.path)))];
    }),

    'PATCH /volumecontent/:id/path': route('write', async ({ call, query, body }) => {
      const [of, number] = [query({ path }), z.int().optional()];
      const change = await body(z.strictObject({ uid: number, gid: number, mode: number }));
      return async (at) => [
        200,
        statOf(at, await call('file.change', { ...inside(at, of.path), ...change })),
      ];
    }),

    'DELETE /volumecontent/:id/path': route('write', ({ call, query }) => {
      const of = query({
        path: path.refine((text) => text !== '/', "cannot be the volume's root"),
      });
      return async (at) => {
        await call('file.remove', { ...inside(at, of.path), recursive: true });
        return [204];
      };
    }),
  };
}
