import type { Bus } from '@offshoot/bus';
import type { Nodes } from './nodes';
import type { Records } from './records';
import type { Settler } from './settler';

/** What every operation of the scheduler works with. */
export interface Parts {
  bus: Bus;
  records: Records;
  nodes: Nodes;
  settler: Settler;
}
