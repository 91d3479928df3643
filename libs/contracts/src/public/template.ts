import * as z from 'zod';
import { taggedName, templateReference, timestamp } from '../fields';
import { changes, reads } from './operation';

export const template = z.object({
  /** The id and the name both work as `template` in `sandbox.create`. */
  id: z.string(),
  /** With its tag, unless that is `latest`. An image that was given no name has its reference. */
  name: z.string(),
  kind: z.enum(['image', 'snapshot']),
  /** A snapshot fixes these. An image has them only as defaults, if at all. */
  vcpus: z.number().nullable(),
  memoryMib: z.number().nullable(),
  diskMib: z.number(),
  /** Where an image came from. */
  source: z.string().nullable(),
  /** The stored size of its layers, counting those that it shares. */
  sizeBytes: z.number(),
  /** An image's `LABEL`s and `EXPOSE`d ports. */
  labels: z.record(z.string(), z.string()),
  ports: z.array(z.string()),
  /** The next three are null for an image, which starts on any node. */
  sandboxId: z.string().nullable(),
  nodeId: z.string().nullable(),
  durability: z.enum(['node', 'store']).nullable(),
  /** Null for a built-in template. */
  createdAt: timestamp.nullable(),
  /** Only a built-in template that has a recipe has this. Its first use makes it true. */
  assembled: z.boolean().optional(),
});
export type Template = z.infer<typeof template>;

const name = templateReference;

export const templateApi = {
  'template.list': reads(
    'snapshot-store',
    z.strictObject({ limit: z.int().min(1).max(1000).default(1000), after: name.optional() }),
    z.object({ templates: z.array(template), next: z.string().nullable() }),
  ),
  'template.get': reads('snapshot-store', z.strictObject({ name }), template),
  'template.tag': changes('snapshot-store', z.strictObject({ name, as: taggedName }), template),
  'template.delete': changes('snapshot-store', z.strictObject({ name }), template),
};
