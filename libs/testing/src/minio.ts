import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { cacheDir } from '@offshoot/assets';

/** Where `npm run setup -- --tests` installs MinIO. */
export const minioDir = (): string => join(cacheDir(), 'minio', 'conda-forge');

/** The copy that set-up installed, else one on PATH. */
export function findMinio(): string | undefined {
  return [minioDir(), ...(process.env.PATH ?? '').split(delimiter)]
    .map((dir) => join(dir, 'minio'))
    .find((path) => existsSync(path));
}
