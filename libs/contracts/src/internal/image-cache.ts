import { z } from 'zod';
import { count } from '../fields';
import { commandDefaults } from '../snapshot-manifest';
import { call } from './call';

const blob = z.object({ url: z.url(), digest: z.string().regex(/^sha256:[0-9a-f]{64}$/) });
export type Blob = z.infer<typeof blob>;

/** A root disk that has never booted. Its blobs are fetched over HTTP with the cluster token. */
export const image = z.object({
  name: z.string(),
  diskBytes: count,
  defaults: commandDefaults,
  /** Run once before the boot snapshot, so that every sandbox finds these programs in memory. */
  warmUp: z.array(z.array(z.string())),
  layers: z.array(z.object({ data: blob, sidecar: blob, fileBytes: count })),
});
export type Image = z.infer<typeof image>;

export const imageCacheCalls = {
  resolve: call('image-cache.resolve', z.object({ name: z.string() }), image.nullable()),
  names: call('image-cache.names', z.object({}), z.array(z.string())),
};
