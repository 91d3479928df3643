import type { Bus } from '@offshoot/bus';
import type { Logger } from '@offshoot/telemetry';
import type { Express } from 'express';
import type { GuestAccess } from '../guest/access';
import type { Host } from '../machine/machine';
import type { Roster } from '../roster';

export interface GradingParts {
  bus: Bus;
  host: Host;
  roster: Roster;
  access: GuestAccess;
  nodeId: string;
  nodeDir: string;
  log: Logger;
  app: Express;
  clusterToken: string;
}

export function serveGrading(_parts: GradingParts): void {}
