import { secret, wholeNumber } from '@offshoot/service';
import { z } from 'zod';
import { DEFAULT_UPLOADS_MIB } from './uploads';

const MAX_MIB = 2 ** 30;
const DEFAULT_CACHE_MIB = 20 * 1024;

const registryHost = z
  .string()
  .toLowerCase()
  .regex(/^([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?$/, 'must be a list of HOST or HOST:PORT');

/** docs/settings.md describes them. */
export const imageCacheSettings = z.object({
  OFFSHOOT_CLUSTER_TOKEN: secret,
  OFFSHOOT_STORE_URL: z.url(),
  OFFSHOOT_IMAGE_CACHE_DIR: z.string(),
  OFFSHOOT_IMAGE_CACHE_MIB: wholeNumber(1, MAX_MIB).default(DEFAULT_CACHE_MIB),
  OFFSHOOT_UPLOADS_MIB: wholeNumber(1, MAX_MIB).default(DEFAULT_UPLOADS_MIB),
  OFFSHOOT_INSECURE_REGISTRIES: z
    .string()
    .transform((list) => list.split(/[\s,]+/).filter(Boolean))
    .pipe(z.array(registryHost))
    .default([]),
});
export type ImageCacheSettings = z.output<typeof imageCacheSettings>;
