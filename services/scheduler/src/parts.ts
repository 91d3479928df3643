import type { Samples } from './samples';
import type { Bus } from '@offshoot/bus';
import type { Logger } from '@offshoot/telemetry';
import type { Groups } from './groups/groups';
import type { Line } from './groups/line';
import type { Steps } from './history/steps';
import type { Limits } from './limits';
import type { Mounts } from './mounts';
import type { Nodes } from './nodes';
import type { OpenForks } from './open-forks';
import type { Placer } from './placer';
import type { Queue } from './queue';
import type { Quotas } from './quotas';
import type { Rebuild } from './rebuild';
import type { Records } from './records';
import type { Settler } from './settler';

/** What every operation of the scheduler works with. */
export interface Parts {
  bus: Bus;
  log: Logger;
  limits: Limits;
  records: Records;
  nodes: Nodes;
  settler: Settler;
  placer: Placer;
  queue: Queue;
  quotas: Quotas;
  mounts: Mounts;
  samples: Samples;
  forks: OpenForks;
  rebuild: Rebuild;
  steps: Steps;
  groups: Groups;
  line: Line;
}
