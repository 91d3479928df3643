import { mkdir, rm } from 'node:fs/promises';
import {
  DEFAULT_DISK_MIB,
  hasCode,
  MIB,
  OffshootError,
  type Image,
  type RegistryAuths,
} from '@offshoot/contracts';
import type { Layer } from '@offshoot/oci';
import type { Logger } from '@offshoot/telemetry';
import { LRUCache } from 'lru-cache';
import type { Converter, LayerSource } from '../convert';
import { isDiskFull } from '../disk-full';
import type { Progress } from '../progress';
import type { Turns } from '../turns';
import type { Uploads } from '../uploads';
import { planDisk } from './disk-sizes';
import { Downloads, Spools } from './downloads';
import { settingsOf } from './image-settings';
import {
  adoptOverlaybd,
  ordinary,
  overlaybdLayers,
  UnmarkedOverlaybd,
  type OverlaybdParts,
} from './overlaybd';
import { Registries, type RegistriesOptions } from './registry';
import { Sources, type Source } from './sources';
import { unpack } from './unpack';

const DOWNLOAD_AHEAD_BYTES = 4096 * MIB;
/** A tar's headers, and what later layers delete, take no room on the disk. */
const UNPACKED_PER_DISK_BYTE = 2;

/** An upload is a manifest whose blobs were uploaded too, or an archive, in which `ref` picks. */
export type ImageSource = { reference: string } | { upload: string; ref?: string };

export interface ImporterParts extends OverlaybdParts, RegistriesOptions {
  converter: Pick<Converter, 'convert'>;
  uploads: Pick<Uploads, 'use'>;
  turns: Turns;
  /** For the importer alone, which empties it. */
  dir: string;
  /** The scratch space for layers that wait for their conversion. */
  downloadAheadBytes?: number;
  log: Logger;
}

type Disk = Pick<Image, 'layers' | 'diskBytes'>;

/** Makes an `Image` of a container image. */
export class Importer {
  private readonly sources: Sources;
  private readonly spools: Spools;
  /** Images that did not fit the usual disk, so that their next import need not find out again. */
  private readonly oversized = new LRUCache<string, true>({ max: 16_384 });
  private cleared: Promise<unknown> | undefined;

  constructor(private readonly parts: ImporterParts) {
    this.sources = new Sources(new Registries(parts), parts.uploads);
    this.spools = new Spools(parts.dir, parts.downloadAheadBytes ?? DOWNLOAD_AHEAD_BYTES);
  }

  /** The filesystem has the usual size if that will do, so that most images share one geometry. */
  async import(
    project: string,
    from: ImageSource,
    { diskMib, auths }: { diskMib?: number; auths?: RegistryAuths },
    progress: Progress,
  ): Promise<Image> {
    const { signal } = progress;
    const maxUnpackedBytes =
      Math.max(diskMib ?? 0, DEFAULT_DISK_MIB) * MIB * UNPACKED_PER_DISK_BYTE;
    let source: Source | undefined;
    try {
      await this.clearScratch();
      const found = (source = await ('reference' in from
        ? this.sources.inRegistry(project, from.reference, auths, {
            signal,
            log: (line) => progress.log(line),
          })
        : this.sources.uploaded(project, from.upload, from.ref, {
            scratchDir: this.parts.dir,
            maxUnpackedBytes,
            signal,
          })));
      const { name, manifest, config } = found;
      const settings = settingsOf(config.value, name);
      const marked = overlaybdLayers(found);
      progress.log(`${name} is ${marked ? 'the overlaybd image ' : ''}${manifest.digest}`);
      if (config.value.config?.OnBuild?.length)
        progress.log(`${name} has ONBUILD triggers, which are not run`);

      const key = `${project} ${manifest.digest}`;
      const adopt = (layers: Layer[]) =>
        adoptOverlaybd(
          this.parts,
          { project, source: found, layers, maxCopiedBytes: maxUnpackedBytes },
          progress,
        );
      const make = () =>
        marked
          ? adopt(marked)
          : this.convertToFit(project, found, diskMib, progress).catch((error: unknown) => {
              if (!(error instanceof UnmarkedOverlaybd)) throw error;
              progress.log('its layers are in overlaybd format, so they are not converted');
              return adopt(found.layers);
            });
      const disk = await this.parts.turns.run(key, signal, make, () =>
        progress.log('waiting for another import of this image'),
      );
      this.parts.log.info({ project, image: name, manifest: manifest.digest }, 'imported an image');
      return { ...disk, ...settings, manifestDigest: manifest.digest };
    } catch (error) {
      signal.throwIfAborted();
      throw explain(error);
    } finally {
      await source?.close();
    }
  }

  /** Removes what a crash left. */
  private clearScratch(): Promise<unknown> {
    const { dir } = this.parts;
    return (this.cleared ??= rm(dir, { recursive: true, force: true })
      .then(() => mkdir(dir, { recursive: true, mode: 0o700 }))
      .catch((error: unknown) => {
        this.cleared = undefined;
        throw error;
      }));
  }

  private async convertToFit(
    project: string,
    source: Source,
    askedMib: number | undefined,
    progress: Progress,
  ): Promise<Disk> {
    const storedBytes = source.layers.reduce((sum, { size }) => sum + size, 0);
    const { diskMib, tryUsual } = planDisk(askedMib, storedBytes);
    const key = `${project} ${source.manifest.digest}`;
    if (tryUsual && !this.oversized.has(key)) {
      try {
        return await this.convert(project, source, DEFAULT_DISK_MIB, progress);
      } catch (error) {
        if (!hasCode(error, 'too_large')) throw error;
        this.oversized.set(key, true);
        progress.log(
          `it does not fit in ${DEFAULT_DISK_MIB} MiB, so it is converted for ${diskMib} MiB`,
        );
      }
    }
    return this.convert(project, source, diskMib, progress);
  }

  private async convert(
    project: string,
    source: Source,
    diskMib: number,
    progress: Progress,
  ): Promise<Disk> {
    const { name, remote, layers } = source;
    const diskBytes = diskMib * MIB;
    const downloads =
      remote &&
      new Downloads(
        this.spools,
        `${project} ${remote.place.registry}`,
        remote.repository,
        layers,
        progress,
      );
    const tars = layers.map((layer, index): LayerSource => {
      const label = `layer ${index + 1}`;
      return {
        diffId: layer.diffId,
        label,
        sizeBytes: layer.size,
        open(signal) {
          const stored = downloads?.read(index, signal) ?? source.read(layer, { signal });
          const maxBytes = diskBytes * UNPACKED_PER_DISK_BYTE;
          return ordinary(unpack(stored, layer, `${label} of ${name}`, maxBytes), index, name);
        },
      };
    });
    try {
      return {
        layers: await this.parts.converter.convert(project, tars, diskBytes, progress),
        diskBytes,
      };
    } catch (error) {
      if (!hasCode(error, 'too_large') || /disk size/.test(error.message)) throw error;
      throw new OffshootError(
        'too_large',
        `${error.message}; if the image is that large, set a disk size above ${diskMib} MiB`,
      );
    } finally {
      await downloads?.close();
    }
  }
}

function explain(error: unknown): unknown {
  if (error instanceof OffshootError || !isDiskFull(error)) return error;
  return new OffshootError('no_space', 'image-cache has no space left to import this image', {
    cause: error,
  });
}
