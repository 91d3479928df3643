export type FrontEnd = 'fuse' | 'ublk';

export interface BlockExport {
  id: string;
  /** Where a host process opens the export. */
  path: string;
  sizeBytes: number;
}

export interface ListedExport extends BlockExport {
  /** Paths, lowest first. The last of a disk's tops takes its writes, and the others await `finish`. */
  stack: { layers: string[]; tops: string[] };
}

export interface Opening {
  layers: string[];
  sizeBytes: number;
  /** A vacant export of this kind and size, to fill in place of a new one. */
  into?: string;
}

export type ByteRange = [start: number, length: number];

export interface BlobRef {
  /** `sha256:HEX`. */
  digest: string;
  sizeBytes: number;
}

export interface BlobRange extends BlobRef {
  offset: number;
  length: number;
}

export interface LayerInfo {
  path: string;
  /** Bytes of data that the layer stores. */
  dataBytes: number;
  /** Bytes that the layer decides, zeroed ranges included. At 0 the layer changes nothing. */
  mappedBytes: number;
  /** Length of the layer's file, without its sidecar. */
  fileBytes: number;
}

/** Counts since the export was opened. */
export interface ExportStats {
  id: string;
  kind: 'disk' | 'memory';
  readBytes: number;
  /** On a memory export, bytes of pages that it had served before. */
  rereadBytes: number;
  writtenBytes: number;
  flushes: number;
  /** Failed requests of every kind. */
  errors: number;
  /** Reads that failed a checksum; they count as errors too. */
  corruptReads: number;
  /** Writes that failed, which also count as errors. On ublk their writer was told they succeeded. */
  failedWrites: number;
}

export interface ProcessSource {
  pid: number;
  mappedPath: string;
  /** Where the kernel can note writes to marked pages, a capture reads only those written since the last. */
  marks?: {
    /** The base includes the last capture of this process. */
    trust: boolean;
    /** Marks the pages that it reads, once a capture has had to read this much. */
    setFromBytes?: number;
  };
}

/** What a memory capture compares with, and where it writes. */
export interface CaptureTarget {
  sizeBytes: number;
  /** The last committed memory stack, lowest layer first. */
  base: string[];
  out: string;
}
