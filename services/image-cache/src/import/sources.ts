import { open, stat } from 'node:fs/promises';
import { OffshootError, type RegistryAuth, type RegistryAuths } from '@offshoot/contracts';
import {
  archiveFiles,
  collect,
  entryFor,
  MAX_CONFIG_BYTES,
  MAX_MANIFEST_BYTES,
  parseReference,
  readSpan,
  readStoredImage,
  readWholeFile,
  resolveImage,
  verified,
  type ArchiveOptions,
  type Bytes,
  type Descriptor,
  type Layer,
  type ResolvedImage,
} from '@offshoot/oci';
import { LRUCache } from 'lru-cache';
import { Turns } from '../turns';
import type { Uploads } from '../uploads';
import type { Caller, Registries, Repository } from './registry';

const CONFIG_CACHE_BYTES = 2 * MAX_CONFIG_BYTES;

/** A repository, and the credentials that a request gave for it. */
export interface Place {
  registry: string;
  repository: string;
  auth: RegistryAuth | undefined;
}

/** An image whose manifest and configuration have been read and checked. */
export interface Source extends ResolvedImage {
  /** For messages. */
  name: string;
  remote?: { place: Place; repository: Repository };
  /** A layer as it is stored, unchecked. */
  read(layer: Layer, caller: Caller): Bytes;
  close(): Promise<void>;
}

const nothingToClose = () => Promise.resolve();

/** Finds images in registries and among a project's uploads. */
export class Sources {
  private readonly turns = new Turns();
  private readonly configs = new LRUCache<string, Buffer>({
    maxSize: CONFIG_CACHE_BYTES,
    sizeCalculation: (bytes) => bytes.length + 256,
  });

  constructor(
    private readonly registries: Registries,
    private readonly uploads: Pick<Uploads, 'use'>,
  ) {}

  /** Always asks the registry, since a tag may have moved and a login may have ended. */
  async inRegistry(
    project: string,
    text: string,
    auths: RegistryAuths | undefined,
    caller: Caller,
  ): Promise<Source> {
    const {
      registry,
      repository: path,
      tag = 'latest',
      digest,
      canonical: name,
    } = parseReference(text);
    const place = { registry, repository: path, auth: entryFor(auths, registry)?.[1] };
    const repository = this.registries.repository(place, place.auth, project);
    const fetchConfig = (descriptor: Descriptor) =>
      this.config(project, repository, descriptor, name, caller);
    const documents = {
      async *manifest(descriptor: Descriptor) {
        yield await repository.manifest(descriptor.digest, caller);
      },
      async *config(descriptor: Descriptor) {
        yield await fetchConfig(descriptor);
      },
    };
    const root = await repository.manifest(digest ?? tag, caller);
    return {
      ...(await resolveImage(root, documents, name)),
      name,
      remote: { place, repository },
      read: (layer, reader) => repository.download(layer, reader),
      close: nothingToClose,
    };
  }

  /** The upload is a manifest whose blobs are uploads too, or an archive. */
  uploaded(
    project: string,
    digest: string,
    ref: string | undefined,
    options: ArchiveOptions,
  ): Promise<Source> {
    // A file that is open stays readable, even if its upload is then discarded.
    return this.uploads.use(project, digest, async (path) => {
      const root = await manifestIn(path);
      if (!root) return inArchive(path, ref, options);
      if (ref !== undefined) {
        throw new OffshootError(
          'invalid_request',
          'select: goes with an archive, and this upload is a manifest',
        );
      }
      const { uploads } = this;
      async function* read(blob: Descriptor) {
        const file = await uploads.use(project, blob.digest, (each) => open(each));
        try {
          yield* readSpan(file, 0, (await file.stat()).size);
        } finally {
          await file.close();
        }
      }
      const name = 'the uploaded image';
      return {
        ...(await resolveImage(root, { manifest: read, config: read }, name)),
        name,
        read,
        close: nothingToClose,
      };
    });
  }

  private config(
    project: string,
    repository: Repository,
    descriptor: Descriptor,
    name: string,
    caller: Caller,
  ): Promise<Buffer> {
    const key = `${project} ${descriptor.digest}`;
    const what = `the configuration of ${name}`;
    return this.turns.run(key, caller.signal, async () => {
      const bytes =
        this.configs.get(key) ??
        (await collect(
          verified(repository.download(descriptor, caller), descriptor, what),
          MAX_CONFIG_BYTES,
          what,
        ));
      this.configs.set(key, bytes);
      return bytes;
    });
  }
}

async function manifestIn(path: string): Promise<Buffer | undefined> {
  if ((await stat(path)).size > MAX_MANIFEST_BYTES) return undefined;
  const bytes = await collect(readWholeFile(path), MAX_MANIFEST_BYTES, 'the upload');
  return /^\s*\{/.test(bytes.toString('utf8', 0, 1024)) ? bytes : undefined;
}

async function inArchive(
  path: string,
  ref: string | undefined,
  options: ArchiveOptions,
): Promise<Source> {
  const name = 'the uploaded archive';
  const files = await archiveFiles(path, name, options);
  try {
    const { layerFiles, ...image } = await readStoredImage(files, ref, name);
    async function* read({ digest }: Layer) {
      yield* layerFiles.get(digest)?.read() ?? [];
    }
    return { ...image, name, read, close: () => files.close() };
  } catch (error) {
    await files.close();
    throw error;
  }
}
