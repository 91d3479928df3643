import { stat } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { Readable } from 'node:stream';
import { OffshootError } from '@offshoot/contracts';
import { archiveFiles, folderFiles } from './image-files';
import { readStoredImage } from './layouts';

const MAX_UNPACKED_BYTES = 64 * 2 ** 30;
/** `oci:5000/app` is an image on a host called "oci". */
const TRANSPORT = /^(?:oci|oci-archive|docker-archive):(?!\d+\/)/;

export interface LocalImage {
  /** The digest of its manifest. */
  manifest: string;
  /** The manifest, the configuration and the layers, each once. A layer's digest is only a claim. */
  blobs: { digest: string; sizeBytes: number; open(): Readable }[];
  close(): Promise<void>;
}

export const isLocalSource = (source: string): boolean => TRANSPORT.test(source);

/** Both the path and the name may hold colons, so the longest path that exists wins. */
async function locate(text: string): Promise<{ path: string; ref?: string; isFolder: boolean }> {
  for (let end = text.length; end > 0; end = text.lastIndexOf(':', end - 1)) {
    const path = text.slice(0, end);
    const found = await stat(path).catch(({ code }: NodeJS.ErrnoException) => {
      if (code === 'EACCES')
        throw new OffshootError('invalid_request', `${path} cannot be read (${code})`);
    });
    if (!found) continue;
    if (!found.isDirectory() && !found.isFile()) {
      throw new OffshootError(
        'invalid_request',
        `${path} is a pipe or a device; save the image to a file first`,
      );
    }
    return { path, ref: text.slice(end + 1) || undefined, isFolder: found.isDirectory() };
  }
  throw new OffshootError('not_found', `there is no file or folder ${JSON.stringify(text)}`);
}

/**
 * Finds the linux/amd64 image in `oci:DIR[:REF]`, `oci-archive:FILE[:REF]` or
 * `docker-archive:FILE[:REF]`. What the path holds decides the format.
 */
export async function readLocalImage(source: string): Promise<LocalImage> {
  if (!isLocalSource(source)) {
    throw new OffshootError(
      'invalid_request',
      `${JSON.stringify(source)} is not oci:DIR or docker-archive:FILE`,
    );
  }
  const { path, ref, isFolder } = await locate(source.replace(TRANSPORT, ''));
  const files = isFolder
    ? folderFiles(path)
    : await archiveFiles(path, path, {
        scratchDir: tmpdir(),
        maxUnpackedBytes: MAX_UNPACKED_BYTES,
      });
  try {
    const { manifest, config, layerFiles } = await readStoredImage(files, ref, path);
    const documents = [manifest, config].map(({ digest, bytes }) => ({
      digest,
      sizeBytes: bytes.length,
      open: () => Readable.from([bytes], { objectMode: false }),
    }));
    const layers = [...layerFiles].map(([digest, file]) => ({
      digest,
      sizeBytes: file.sizeBytes,
      open: () => Readable.from(file.read(), { objectMode: false }),
    }));
    return {
      manifest: manifest.digest,
      blobs: [...documents, ...layers],
      close: () => files.close(),
    };
  } catch (error) {
    await files.close();
    throw error;
  }
}
