import { OffshootError } from '@offshoot/contracts';

export interface PackedContext {
  /** The Dockerfile's text. */
  dockerfile: string;
  digest: string;
  sizeBytes: number;
  files: number;
  /** The hosts that FROM and `--from` may name. */
  registries: string[];
}

export interface PackOptions {
  /** The Dockerfile's path. The default is `Dockerfile` in the folder. */
  dockerfile?: string;
  /** The build's arguments, which FROM may use. */
  args?: Record<string, string>;
  out: string;
}

/** Writes a folder, less what its `.dockerignore` names, as the tar that a build takes. */
export function packContext(dir: string, options: PackOptions): Promise<PackedContext> {
  return Promise.reject(new OffshootError('unsupported', `cannot pack ${dir} to ${options.out}`));
}
