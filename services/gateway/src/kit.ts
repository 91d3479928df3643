import type { Bus } from '@offshoot/bus';
import type { Logger } from '@offshoot/telemetry';
import type { Spending } from './access/spending';
import type { Act } from './dispatcher';
import type { Router } from './router';
import type { Upstream } from './upstream';

/** What the operations that are made of other operations work with. */
export interface Kit {
  act: Act;
  bus: Bus;
  router: Router;
  spending: Spending;
  upstream: Upstream;
  log: Logger;
  /** `OFFSHOOT_TIMEOUT_SCALE`. */
  scale: number;
}
