import type { Bus } from '@offshoot/bus';
import {
  bootableOf,
  DEFAULT_DISK_MIB,
  hasCode,
  MIB,
  mibOf,
  OffshootError,
  snapshotStoreCalls,
  taggedName,
  type Image,
  type RegistryAuths,
} from '@offshoot/contracts';
import { located, quoted, type Origin } from '@offshoot/dockerfile';
import { untilAborted, untilAvailable } from '@offshoot/service';
import type { Converter } from '../convert';
import type { Importer } from '../import';
import type { Progress } from '../progress';
import { BLANK_IMAGE, type Disk } from './disk';

const CATALOGUE_PATIENCE_MS = 15_000;

export interface BaseParts {
  bus: Pick<Bus, 'call'>;
  importer: Pick<Importer, 'import'>;
  converter: Pick<Converter, 'convert'>;
}

/** An image that a build starts from or copies from, and its disk in this build. */
export interface Base {
  image: Image;
  disk: Disk;
}

type External = Exclude<Origin, { kind: 'stage' }>;
type Found = { image: Image; diskMib?: number };

/** Finds the images that one build names, each once. */
export class Bases {
  private readonly found = new Map<string, Promise<Found>>();

  constructor(
    private readonly parts: BaseParts,
    private readonly project: string,
    private readonly request: { diskMib?: number; auths?: RegistryAuths; inherit?: true },
    private readonly progress: Progress,
  ) {}

  /** Only the template's own base must fit the request's disk. Any other keeps a larger one. */
  async obtain(origin: External, isTemplateBase: boolean): Promise<Base> {
    const asked = this.request.diskMib;
    const importMib = isTemplateBase || (asked ?? 0) > DEFAULT_DISK_MIB ? asked : undefined;
    const key = JSON.stringify([origin, importMib]);
    const finding = this.found.get(key) ?? this.find(origin, importMib);
    this.found.set(key, finding);
    const { image, diskMib: ofTemplate } = await finding;
    const diskMib = asked && Math.max(asked, isTemplateBase ? 0 : mibOf(image.diskBytes));
    const { diskBytes: sizeBytes } = bootableOf(image, { diskMib }, { diskMib: ofTemplate });
    return { image, disk: { layers: image.layers, filesystemBytes: image.diskBytes, sizeBytes } };
  }

  private async find(origin: External, diskMib: number | undefined): Promise<Found> {
    const { project, progress, parts } = this;
    if (origin.kind === 'scratch') {
      const diskBytes = Math.min(diskMib ?? DEFAULT_DISK_MIB, DEFAULT_DISK_MIB) * MIB;
      const layers = await parts.converter.convert(project, [], diskBytes, progress);
      return { image: { ...BLANK_IMAGE, layers, diskBytes } };
    }
    const { name } = origin;
    const known = await this.findTemplate(name);
    if (known) {
      // The template may be removed while the build runs.
      await progress.keep(known.image.layers);
      return known;
    }
    try {
      const options = { diskMib, auths: this.request.auths };
      return {
        image: await parts.importer.import(project, { reference: name }, options, progress),
      };
    } catch (error) {
      const mayBeTemplate = taggedName.safeParse(name).success && !hasCode(error, 'cancelled');
      throw mayBeTemplate
        ? located(`no template is named ${quoted(name)}, and as an image`, error)
        : error;
    }
  }

  private async findTemplate(template: string): Promise<Found | null> {
    const { bus } = this.parts;
    const request = { project: this.project, template };
    const ask = <T>(call: () => Promise<T>) =>
      untilAvailable(CATALOGUE_PATIENCE_MS, () => untilAborted(call(), this.progress.signal));
    const found = await ask(() => bus.call(snapshotStoreCalls.findImage, request));
    if (found) {
      const { image, sizes } = found;
      // A built-in template's user is a convenience for sandboxes. Dockerfiles expect root, in `/`.
      const isBuiltIn = found.template.createdAt === null;
      const defaults =
        isBuiltIn && !this.request.inherit ? { env: image.defaults.env } : image.defaults;
      return { image: { ...image, defaults }, diskMib: sizes.diskMib };
    }
    if ((await ask(() => bus.call(snapshotStoreCalls.find, request)))?.kind !== 'snapshot')
      return null;
    const message = `${quoted(template)} is a snapshot of a sandbox, and a build needs an image: a template that was pulled or built`;
    throw new OffshootError('invalid_request', message);
  }
}
