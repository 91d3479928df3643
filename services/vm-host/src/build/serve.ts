import type { Bus } from '@offshoot/bus';
import type { BlobRef, Bootable, LayerRef } from '@offshoot/contracts';
import type { Logger } from '@offshoot/telemetry';
import type { Express } from 'express';
import type { Machine } from '../machine/machine';

export interface BuildParts {
  bus: Bus;
  app: Express;
  clusterToken: string;
  log: Logger;
  nodeId: string;
  /** Boots a guest that is no sandbox, after the node has admitted it. The caller destroys it. */
  boot(bootable: Bootable): Promise<Machine>;
  /** Compresses a finished local layer and stores it as a blob. */
  publish(layer: LayerRef): Promise<BlobRef>;
}

export function serveBuilds(parts: BuildParts): { close(): Promise<void> } {
  parts.log.debug('serving builds');
  return { close: () => Promise.resolve() };
}
