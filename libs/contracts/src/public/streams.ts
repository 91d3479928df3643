import * as z from 'zod';
import { count, digest, guestPath, guestPort, guestUser, reference, token } from '../fields';

const decimal = z.string().regex(/^\d{1,15}$/, 'must be a whole number');
const file = { id: reference, path: guestPath, user: guestUser.optional() };

/**
 * Bulk bytes travel over HTTP alone, with these query parameters. The gateway relays each route
 * to the same route on the sandbox's node, or for `uploadByDigest` on image-cache.
 */
export const streamRoutes = {
  /** GET: the body is the file. A failure after the first byte breaks the connection. */
  download: {
    path: '/v1/file/content',
    query: z.strictObject({ ...file, offset: decimal.transform(Number).pipe(count).optional() }),
  },
  /** PUT: the body replaces the file once it has all arrived, and the reply is its entry. */
  upload: {
    path: '/v1/file/content',
    query: z.strictObject({
      ...file,
      mode: z
        .string()
        .regex(/^0?[0-7]{3,4}$/, 'must be octal, such as 644')
        .transform((octal) => Number.parseInt(octal, 8))
        .optional(),
    }),
  },
  /**
   * PUT: the body is a file for a pull or a build, and the reply is that of `upload.write`. With no
   * digest to check, it is kept under the one that it has.
   */
  uploadByDigest: {
    path: '/v1/upload/content',
    query: z.strictObject({ digest: digest.optional() }),
  },
  /** GET with `Upgrade: tcp`: after status 101 the connection carries a guest port's bytes. */
  tunnel: {
    path: '/v1/tunnel',
    query: z.strictObject({
      id: reference,
      port: decimal.transform(Number).pipe(guestPort),
    }),
  },
};

/** GET, with no key: the link of an artifact. */
export const artifactRoute = {
  path: '/v1/artifact/content',
  query: z.strictObject({ project: token, id: token, token: reference }),
};

export const TUNNEL_PROTOCOL = 'tcp';
