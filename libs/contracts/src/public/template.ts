import { z } from 'zod';
import { reference, timestamp } from '../fields';
import { changes, reads } from './operation';

export const template = z.object({
  /** A snapshot's id, or an image's name. Either works as `template` in `sandbox.create`. */
  id: z.string(),
  name: z.string(),
  kind: z.enum(['image', 'snapshot']),
  /** The rest is null for an image, which starts at any size on any node. */
  vcpus: z.number().nullable(),
  memoryMib: z.number().nullable(),
  sandboxId: z.string().nullable(),
  nodeId: z.string().nullable(),
  durability: z.enum(['node', 'store']).nullable(),
  createdAt: timestamp.nullable(),
});
export type Template = z.infer<typeof template>;

export const templateApi = {
  'template.list': reads(
    'snapshot-store',
    z.strictObject({ limit: z.int().min(1).max(1000).default(1000), after: reference.optional() }),
    z.object({ templates: z.array(template), next: z.string().nullable() }),
  ),
  'template.delete': changes('snapshot-store', z.strictObject({ name: reference }), template),
};
