import { z } from 'zod';
import { nothing, sizes, token } from '../fields';
import { image } from '../image';
import { template } from '../public/template';
import { sharedBoot } from '../shared-boot';
import { snapshotManifest } from '../snapshot-manifest';
import { call } from './call';

/** An image, and the sizes that its sandboxes get unless they ask for others. */
const sizedImage = z.object({ image, sizes });
const ofTemplate = z.object({ project: token, template: z.string() });
const bootClaim = z.object({ key: z.string().regex(/^[0-9a-f]{64}$/), nodeId: token });

export const snapshotStoreCalls = {
  /**
   * What a template's name or id stands for. An image reference that is new to the project is
   * imported first, for a disk of `diskMib`. Fails with `not_found`.
   */
  resolve: call(
    'snapshot-store.resolve',
    ofTemplate.extend({ diskMib: sizes.shape.diskMib }),
    z.union([sizedImage, z.object({ snapshot: snapshotManifest })]),
  ),
  /** The image that has this name, id or reference. Imports nothing. */
  findImage: call(
    'snapshot-store.find-image',
    ofTemplate,
    sizedImage.extend({ template }).nullable(),
  ),
  /** Fails with `already_exists` if a snapshot or a built-in template has one of these names. */
  checkNames: call(
    'snapshot-store.check-names',
    z.object({ project: token, names: z.array(z.string()) }),
    nothing,
  ),
  /**
   * Points each of `names` (tagged names or image references) at an image, whatever image it stood
   * for before. With none, the image is listed under its id. Returns the first. Safe to repeat.
   */
  register: call(
    'snapshot-store.register',
    sizedImage.extend({ project: token, names: z.array(z.string()), source: z.string() }),
    template,
  ),
  /**
   * The boot snapshot with this key. Null makes the node the one that boots it, for as long as it
   * repeats this call every few seconds. Meanwhile the same call from another node waits. A stored
   * snapshot whose id is `damagedId` counts as absent.
   */
  claimBoot: call(
    'snapshot-store.claim-boot',
    bootClaim.extend({ damagedId: token.optional() }),
    sharedBoot.nullable(),
  ),
  /** Ends a claim, with its snapshot or with none. */
  settleBoot: call(
    'snapshot-store.settle-boot',
    bootClaim.extend({ boot: sharedBoot.nullable() }),
    nothing,
  ),
  /** The template with this name or id, if there is one. */
  find: call('snapshot-store.find', ofTemplate, template.nullable()),
  /** Enters a snapshot that its node has synced. Safe to repeat. Fails if its name is taken. */
  commit: call('snapshot-store.commit', snapshotManifest, nothing),
  /** Takes a snapshot out of the catalogue, and then off its node. Safe to repeat. */
  discard: call('snapshot-store.discard', z.object({ snapshotId: token }), nothing),
  /** Which of these snapshots the catalogue has never heard of. */
  missing: call('snapshot-store.missing', z.array(token).max(10_000), z.array(token)),
};
