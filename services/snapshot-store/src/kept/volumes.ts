import {
  imageCacheCalls,
  layerOf,
  noSuch,
  OffshootError,
  snapshotStoreCalls as calls,
  storedVolume,
  type StoredVolume,
} from '@offshoot/contracts';
import type { Parts } from '../parts';
import { Shelf } from './shelf';

export const volumeShelf = (parts: Parts) =>
  new Shelf<StoredVolume>(parts, {
    folder: 'volumes',
    schema: storedVolume,
    nameOf: ({ name }) => name,
    placeOf: ({ name }) => name,
    blobsOf: ({ layers }) =>
      layers.map(({ digest = '', fileBytes }) => ({ digest, sizeBytes: fileBytes })),
  });

function required(found: StoredVolume | undefined, name: string): StoredVolume {
  if (found) return found;
  throw noSuch('volume', name);
}

/** Keeps volumes. Who may write to one is the scheduler's affair. */
export function serveVolumes(parts: Parts): void {
  const { bus } = parts;
  const shelf = volumeShelf(parts);

  async function blank(project: string, sizeBytes: number) {
    return (await bus.call(imageCacheCalls.blank, { project, sizeBytes })).map(layerOf);
  }

  bus.serve(calls.addVolume, ({ layers, ...volume }) =>
    shelf.change(volume.project, volume.name, async (found) => {
      if (found?.id === volume.id) return found;
      if (found)
        throw new OffshootError('already_exists', `there is a volume ${volume.name} already`);
      return {
        ...volume,
        layers: layers ?? (await blank(volume.project, volume.sizeBytes)),
        generation: layers ? 1 : 0,
        saved: null,
        createdAt: new Date().toISOString(),
      };
    }),
  );
  bus.serve(calls.volume, async ({ project, name }) =>
    required(await shelf.find(project, name), name),
  );
  bus.serve(calls.removeVolume, async ({ project, name }) =>
    required(await shelf.remove(project, name), name),
  );
  bus.serve(calls.volumes, async ({ project, ...which }) => {
    const { items, next } = await shelf.page(project, which);
    const volumes = items.map(({ layers, ...rest }) => ({
      ...rest,
      storedBytes: layers.reduce((sum, { fileBytes }) => sum + fileBytes, 0),
    }));
    return { volumes, next };
  });
  bus.serveAction(calls.saveVolume, async ({ project, volume, stamp }) => {
    await shelf.change(project, volume.name, (found) => {
      const own = found?.saved?.sandboxId === stamp.sandboxId ? found.saved : undefined;
      if (found?.id !== volume.id || (!own && found.generation !== volume.generation)) {
        throw new OffshootError(
          'wrong_state',
          'another sandbox has saved it since, or it was deleted',
        );
      }
      const isEarlier = own && (stamp.epoch - own.epoch || stamp.at.localeCompare(own.at)) <= 0;
      if (isEarlier) return found;
      return { ...found, layers: volume.layers, generation: volume.generation + 1, saved: stamp };
    });
  });
}
