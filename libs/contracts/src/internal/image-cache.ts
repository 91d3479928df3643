import { z } from 'zod';
import { diskMib, nothing, token } from '../fields';
import { image } from '../image';
import { call } from './call';

export const imageCacheCalls = {
  /** The images that come with the platform. Their layers are in the object store. */
  builtIn: call('image-cache.built-in', nothing, z.array(z.object({ name: z.string(), image }))),
  /** Imports from a registry, with the credentials of image-cache's own Docker configuration. */
  import: call(
    'image-cache.import',
    z.object({ project: token, reference: z.string(), diskMib: diskMib.optional() }),
    image,
  ),
  /**
   * Where blobs are read and written over HTTP, with the cluster token: at the replica that answers,
   * and at all that are alive.
   */
  locate: call(
    'image-cache.locate',
    nothing,
    z.object({ url: z.url(), replicas: z.array(z.object({ id: token, url: z.url() })) }),
  ),
};
