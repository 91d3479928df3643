import { hash } from 'node:crypto';

/** Raise it whenever the same tars would give a different filesystem. Old results are then unused. */
const CONVERTER_VERSION = 1;

/** The OCI chain id of each prefix of an image's layers. */
export function chainIds(diffIds: string[]): string[] {
  let chain = '';
  return diffIds.map(
    (diffId) => (chain = chain ? `sha256:${hash('sha256', `${chain} ${diffId}`)}` : diffId),
  );
}

/** Its record lists the whole stack, as a layer fits only the blobs that it was made on. */
export function recordKey(project: string, chainId: string, diskBytes: number): string {
  return `conversions/v${CONVERTER_VERSION}/${hash('sha256', project)}/${diskBytes}/${chainId.replace(':', '-')}`;
}
