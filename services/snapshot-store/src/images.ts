import { hash } from 'node:crypto';
import { derivedId, image, sizes, token, type Image } from '@offshoot/contracts';
import * as z from 'zod';

/** A stored format: one object for each name. */
export const namedImage = z.object({
  version: z.literal(1),
  project: token,
  /** A tagged name without `:latest`, a canonical reference, or the id. */
  name: z.string(),
  /** Made from the image and its sizes, so names for the same thing share it. */
  id: token,
  source: z.string(),
  createdAt: z.string(),
  image,
  sizes,
});
export type NamedImage = z.infer<typeof namedImage>;
export type ImageContent = Pick<NamedImage, 'project' | 'source' | 'image' | 'sizes'>;

export const imageKey = (project: string, name: string) =>
  `templates/${hash('sha256', `${project}/${name}`)}.json`;

export const idOf = ({ project, image, sizes }: ImageContent): string =>
  derivedId(project, JSON.stringify([image, sizes.vcpus, sizes.memoryMib, sizes.diskMib]));

/** Counted among the references to blobs, to tell whether any template has an image. */
export const imageMark = (topDigest: string) => `image-${topDigest}`;

export function rootsOfImage({ layers }: Image): string {
  const digests = layers.map(({ digest }) => digest);
  return [...digests, ...digests.slice(-1).map(imageMark)].join(' ');
}
