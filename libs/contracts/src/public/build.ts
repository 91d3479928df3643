import { z } from 'zod';
import { digest, taggedName, text } from '../fields';
import { job, templateOptions } from './job';
import { changes } from './operation';

export const buildApi = {
  'template.build': changes(
    'image-cache',
    z.strictObject({
      name: taggedName,
      /** More tags for the same name. */
      tags: z
        .array(z.string().regex(/^\w[\w.-]{0,127}$/))
        .max(32)
        .default([]),
      dockerfile: text(256 * 1024).optional(),
      /** An uploaded tar of the files that COPY and ADD take. */
      context: digest.optional(),
      ...templateOptions,
    }),
    job,
  ),
};
