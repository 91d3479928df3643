import { fileURLToPath } from 'node:url';
import * as z from 'zod';
import { isKey } from './arguments';

const S3_URL = /^s3:\/\/([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])(?:\/(.*?))?\/?$/;

export const STORE_URL_FORMS = 'must be file:///FOLDER or s3://BUCKET[/PREFIX]';

/** Null for what is no store's URL. A prefix is empty or ends with `/`. */
export function parseStoreUrl(
  url: string,
): { folder: string } | { bucket: string; prefix: string } | null {
  const [, bucket, prefix] = S3_URL.exec(url) ?? [];
  if (bucket && !prefix) return { bucket, prefix: '' };
  if (bucket && prefix) return isKey(prefix) ? { bucket, prefix: `${prefix}/` } : null;
  try {
    return { folder: fileURLToPath(url) };
  } catch {
    return null;
  }
}

/** Errors name the endpoint, so it must hold no secret. */
const isEndpoint = (url: string) => /^https?:\/\/[^@?#\s]+$/.test(url) && URL.canParse(url);

/** Fields to spread into a service's settings; docs/settings.md describes them. */
export const storeSettings = {
  OFFSHOOT_STORE_URL: z.string().refine(parseStoreUrl, STORE_URL_FORMS),
  OFFSHOOT_S3_ENDPOINT: z
    .string()
    .refine(isEndpoint, 'must be an http: or https: URL, with no password or query')
    .optional(),
  AWS_REGION: z.string().optional(),
  AWS_ACCESS_KEY_ID: z.string().optional(),
  AWS_SECRET_ACCESS_KEY: z.string().optional(),
  AWS_SESSION_TOKEN: z.string().optional(),
};

export type StoreSettings = z.output<z.ZodObject<typeof storeSettings>> & {
  OFFSHOOT_TIMEOUT_SCALE?: number;
};
