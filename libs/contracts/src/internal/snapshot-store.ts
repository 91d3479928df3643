import { z } from 'zod';
import { nothing, token } from '../fields';
import { template } from '../public/template';
import { snapshotManifest } from '../snapshot-manifest';
import { call } from './call';
import { image } from './image-cache';

export const snapshotStoreCalls = {
  /** What a template's name or id stands for. Fails with `not_found`. */
  resolve: call(
    'snapshot-store.resolve',
    z.object({ project: token, template: z.string() }),
    z.union([z.object({ image }), z.object({ snapshot: snapshotManifest })]),
  ),
  /** The template with this name or id, if there is one. */
  find: call(
    'snapshot-store.find',
    z.object({ project: token, template: z.string() }),
    template.nullable(),
  ),
  /** Enters a snapshot that its node has synced. Safe to repeat. Fails if its name is taken. */
  commit: call('snapshot-store.commit', snapshotManifest, nothing),
  /** Takes a snapshot out of the catalogue, and then off its node. Safe to repeat. */
  discard: call('snapshot-store.discard', z.object({ snapshotId: token }), nothing),
  /** Which of these snapshots the catalogue has never heard of. */
  missing: call('snapshot-store.missing', z.array(token).max(10_000), z.array(token)),
};
