import * as z from 'zod';
import { blobRef } from '../blob';
import { count, digest, nothing, sizes, token } from '../fields';
import { image } from '../image';
import { portableSnapshot } from '../portable-snapshot';
import { artifact } from '../public/artifact';
import { sandbox } from '../public/sandbox';
import { template } from '../public/template';
import { sharedBoot } from '../shared-boot';
import { mountedVolume, snapshotManifest, snapshotSummary } from '../snapshot-manifest';
import { storedStep } from '../stored-step';
import { storedVolume, writerStamp } from '../stored-volume';
import { call } from './call';

/** An image, and the sizes that its sandboxes get unless they ask for others. */
const sizedImage = z.object({ image, sizes });
const ofTemplate = z.object({ project: token, template: z.string() });
const ofVolume = z.object({ project: token, name: z.string() });
const bootClaim = z.object({ key: z.string().regex(/^[0-9a-f]{64}$/), nodeId: token });

export const snapshotStoreCalls = {
  /**
   * What a template's name or id stands for. An image reference that is new to the project is
   * imported first, for a disk of `diskMib`. Fails with `not_found`.
   */
  resolve: call(
    'snapshot-store.resolve',
    ofTemplate.extend({ diskMib: sizes.shape.diskMib }),
    z.union([sizedImage, z.object({ snapshot: snapshotManifest, stored: z.boolean() })]),
  ),
  /** The image that has this name, id or reference. Imports nothing. */
  findImage: call(
    'snapshot-store.find-image',
    ofTemplate,
    sizedImage.extend({ template }).nullable(),
  ),
  /** Fails with `already_exists` if a snapshot or `base` has one of these names. */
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
  /** The boot snapshot with this key, if there is one. Claims nothing. */
  findBoot: call('snapshot-store.find-boot', bootClaim.pick({ key: true }), sharedBoot.nullable()),
  /** Ends a claim, with its snapshot or with none. */
  settleBoot: call(
    'snapshot-store.settle-boot',
    bootClaim.extend({ boot: sharedBoot.nullable() }),
    nothing,
  ),
  /** The template with this name or id, if there is one. */
  find: call('snapshot-store.find', ofTemplate, template.nullable()),
  /**
   * Enters a snapshot that its node has synced, and does not touch the object store. Safe to
   * repeat. Fails if its name is taken.
   */
  commit: call('snapshot-store.commit', snapshotManifest, nothing),
  /**
   * Copies a blob to the object store from a node, whose `url` has image-cache's routes for blobs,
   * and retains it. An earlier try is continued. Fails with `corrupt` if the digest is wrong.
   */
  upload: call('snapshot-store.upload', z.object({ blob: blobRef, url: z.url() }), nothing),
  /**
   * Writes a committed snapshot's manifest to the object store, which makes it `stored`; unless the
   * store lacks some of its blobs, which are then `missing`. Safe to repeat. Fails with `not_found`
   * if the snapshot has been discarded, and with `wrong_state` if it was never committed.
   */
  complete: call(
    'snapshot-store.complete',
    portableSnapshot,
    z.object({ missing: z.array(digest) }),
  ),
  /** Null until the snapshot is stored. Fails with `corrupt` if its object is damaged. */
  fetch: call('snapshot-store.fetch', z.object({ snapshotId: token }), portableSnapshot.nullable()),
  /**
   * Keeps the collector off these blobs for `forMs`, and for `graceMs` at least. Whoever is about to
   * name a blob calls this first, and only then looks whether the store has it.
   */
  retain: call(
    'snapshot-store.retain',
    z.object({ digests: z.array(digest).max(10_000), forMs: count.default(0) }),
    z.object({ graceMs: count }),
  ),
  /**
   * Each sandbox that has a stored pause or checkpoint, with the latest of them, as it was when that
   * was stored. In order of id, or `only` that one. For a scheduler that has lost its records.
   */
  storedSandboxes: call(
    'snapshot-store.stored-sandboxes',
    z.object({ after: token.optional(), only: token.optional() }),
    z.object({
      sandboxes: z.array(z.object({ sandbox, manifest: snapshotSummary })),
      next: token.nullable(),
    }),
  ),
  /** The steps that were stored with a sandbox's snapshots, a few at a time, for the same. */
  storedSteps: call(
    'snapshot-store.stored-steps',
    z.object({ sandboxId: token, after: token.optional() }),
    z.object({ steps: z.array(storedStep), next: token.nullable() }),
  ),
  /** What each of these snapshots survives. Null if the catalogue does not have it. */
  durability: call(
    'snapshot-store.durability',
    z.array(token).max(10_000),
    z.array(z.enum(['node', 'store']).nullable()),
  ),
  /**
   * The bytes that each project keeps in the object store, or `only` that one: the layers of its
   * images and those that its sandboxes wrote, each counted once. One with none is left out.
   */
  storage: call(
    'snapshot-store.storage',
    z.object({ only: token.optional() }),
    z.array(z.object({ project: token, bytes: count })),
  ),
  /** Without `layers` it is blank. Fails with `already_exists`, unless that volume has this id. */
  addVolume: call(
    'snapshot-store.add-volume',
    storedVolume.pick({ id: true, project: true, name: true, sizeBytes: true }).extend({
      layers: storedVolume.shape.layers.optional(),
    }),
    storedVolume,
  ),
  /** These two fail with `not_found`. */
  volume: call('snapshot-store.volume', ofVolume, storedVolume),
  removeVolume: call('snapshot-store.remove-volume', ofVolume, storedVolume),
  volumes: call(
    'snapshot-store.volumes',
    z.object({ project: token, limit: count, after: z.string().optional() }),
    z.object({
      volumes: z.array(storedVolume.omit({ layers: true }).extend({ storedBytes: count })),
      next: z.string().nullable(),
    }),
  ),
  /**
   * Makes a writer's state the volume's, unless it has a later one of that writer. Fails with
   * `wrong_state` if another has saved or deleted it since this one mounted it.
   */
  saveVolume: call(
    'snapshot-store.save-volume',
    z.object({ project: token, volume: mountedVolume, stamp: writerStamp }),
    nothing,
  ),
  /** Its blob is in the object store. If there is one of this id, that is given instead. */
  addArtifact: call(
    'snapshot-store.add-artifact',
    z.object({ project: token, artifact }),
    artifact,
  ),
  artifact: call(
    'snapshot-store.artifact',
    z.object({ project: token, id: z.string() }),
    artifact.nullable(),
  ),

  /** Which of these snapshots the catalogue has never heard of. */
  missing: call('snapshot-store.missing', z.array(token).max(10_000), z.array(token)),
};
