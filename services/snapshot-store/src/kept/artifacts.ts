import type { OwnerHandlers } from '@offshoot/bus';
import { artifact, noSuch, snapshotStoreCalls as calls, token } from '@offshoot/contracts';
import type { z } from 'zod';
import type { Parts } from '../parts';
import { Shelf } from './shelf';

/** A stored format. */
const storedArtifact = artifact.extend({ project: token });

export const artifactShelf = (parts: Parts) =>
  new Shelf<z.infer<typeof storedArtifact>>(parts, {
    folder: 'artifacts',
    schema: storedArtifact,
    nameOf: ({ id }) => id,
    placeOf: ({ createdAt, id }) => `${createdAt} ${id}`,
    blobsOf: ({ sha256, sizeBytes }) =>
      sizeBytes > 0 ? [{ digest: `sha256:${sha256}`, sizeBytes }] : [],
  });

/** Serves the gateway's calls, and gives the public operations. */
export function serveArtifacts(parts: Parts) {
  const { bus } = parts;
  const shelf = artifactShelf(parts);
  bus.serve(calls.addArtifact, async ({ project, artifact: made }) =>
    artifact.parse(await shelf.change(project, made.id, (found) => found ?? { ...made, project })),
  );
  bus.serve(calls.artifact, async ({ project, id }) =>
    artifact.nullable().parse((await shelf.find(project, id)) ?? null),
  );
  return {
    async 'artifact.list'(request, { project }) {
      const { items, next } = await shelf.page(project, request);
      return { artifacts: items.map((each) => artifact.parse(each)), next };
    },
    async 'artifact.delete'({ id }, { project }) {
      const found = await shelf.remove(project, id);
      if (found) return artifact.parse(found);
      throw noSuch('artifact', id);
    },
  } satisfies Partial<OwnerHandlers<'snapshot-store'>>;
}
