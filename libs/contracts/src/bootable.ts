import * as z from 'zod';
import { OffshootError } from './errors';
import { count, shape, type Sizes } from './fields';
import { DEFAULT_DISK_MIB, image, type Image } from './image';
import { DEFAULT_SHAPE } from './public/sandbox';

export const MIB = 2 ** 20;

/** An image at one size, which is what boots. */
export const bootable = z.object({ image, shape, diskBytes: count });
export type Bootable = z.infer<typeof bootable>;

export const mibOf = (bytes: number): number => Math.ceil(bytes / MIB);

/** Each size is the one asked for, or else the template's, or else the platform's default. */
export function bootableOf(image: Image, asked: Sizes, ofTemplate: Sizes = {}): Bootable {
  const ownMib = mibOf(image.diskBytes);
  const diskMib = asked.diskMib ?? ofTemplate.diskMib ?? Math.max(ownMib, DEFAULT_DISK_MIB);
  if (diskMib < ownMib) {
    const message = `diskMib: the template's filesystem has ${ownMib} MiB, and can only grow`;
    throw new OffshootError('invalid_request', message);
  }
  const vcpus = asked.vcpus ?? ofTemplate.vcpus ?? DEFAULT_SHAPE.vcpus;
  const memoryMib = asked.memoryMib ?? ofTemplate.memoryMib ?? DEFAULT_SHAPE.memoryMib;
  return { image, shape: { vcpus, memoryMib }, diskBytes: diskMib * MIB };
}
