import { storeSettings } from '@offshoot/object-store';
import { listOf, networkSettings, redisUrl, secret, wholeNumber } from '@offshoot/service';
import * as z from 'zod';
import { DEFAULT_UPLOADS_MIB } from './uploads';

const MAX_MIB = 2 ** 30;
const DEFAULT_CACHE_MIB = 20 * 1024;
const DAY_SECONDS = 24 * 3600;

const registryHost = z
  .string()
  .toLowerCase()
  .regex(/^([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?$/, 'must be a list of HOST or HOST:PORT');

/** docs/settings.md describes them. */
export const imageCacheSettings = z.object({
  OFFSHOOT_CLUSTER_TOKEN: secret,
  ...storeSettings,
  OFFSHOOT_REDIS_URL: redisUrl,
  OFFSHOOT_IMAGE_CACHE_DIR: z.string(),
  OFFSHOOT_IMAGE_CACHE_MIB: wholeNumber(1, MAX_MIB).default(DEFAULT_CACHE_MIB),
  OFFSHOOT_LAYER_CACHE_SECONDS: wholeNumber(0, 365 * DAY_SECONDS).default(7 * DAY_SECONDS),
  OFFSHOOT_UPLOADS_MIB: wholeNumber(1, MAX_MIB).default(DEFAULT_UPLOADS_MIB),
  OFFSHOOT_RECIPES: z.string().optional(),
  OFFSHOOT_INSECURE_REGISTRIES: listOf(registryHost).default([]),
  ...networkSettings,
});
export type ImageCacheSettings = z.output<typeof imageCacheSettings>;
