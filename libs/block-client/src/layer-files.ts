/** The file that holds a sealed layer's checksums. The layer cannot be read without it. */
export function sidecarPath(path: string): string {
  return `${path}.sums`;
}

/** A layer and every companion it may have. A synced layer has the first two only. */
export function layerFiles(path: string): string[] {
  return [path, sidecarPath(path), `${path}.journal`, `${path}.journal.new`];
}
