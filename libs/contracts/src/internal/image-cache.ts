import * as z from 'zod';
import { blobRef } from '../blob';
import { count, digest, diskMib, nothing, sizes, token } from '../fields';
import { image } from '../image';
import { jobApi } from '../public/job';
import { upload, uploadApi } from '../public/upload';
import { call } from './call';

const builtInImage = z.object({
  name: z.string(),
  aliases: z.array(z.string()).default([]),
  sizes: sizes.default({}),
  image,
  /** Only a recipe has this. While it is false, the image has no layers. */
  assembled: z.boolean().optional(),
});
export type BuiltInImage = z.infer<typeof builtInImage>;

/** GET, with the cluster token and the project's header: the body is one of its uploads. */
export const uploadReadRoute = { path: '/internal/upload', query: z.strictObject({ digest }) };

export const imageCacheCalls = {
  /** The images that come with the platform. It answers without asking any other service. */
  builtIn: call('image-cache.built-in', nothing, z.array(builtInImage)),
  /** Answers once a built-in recipe's layers are in the object store. */
  assemble: call('image-cache.assemble', z.object({ name: z.string() }), builtInImage),
  /** Imports from a registry, with the credentials of image-cache's own Docker configuration. */
  import: call(
    'image-cache.import',
    z.object({ project: token, reference: z.string(), diskMib: diskMib.optional() }),
    image,
  ),
  /** The layers of an empty filesystem. */
  blank: call(
    'image-cache.blank',
    z.object({ project: token, sizeBytes: count }),
    z.array(blobRef),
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
  /** From one replica to the one that runs the job. Null if it does not. */
  readJob: call(
    'image-cache.read-job',
    jobApi['job.read'].request,
    jobApi['job.read'].result.nullable(),
  ),
  /** From one replica to the one that has the pieces before this one. */
  writeUpload: call(
    'image-cache.write-upload',
    z.object({ project: token, piece: uploadApi['upload.write'].request }),
    upload,
  ),
};
