import type { BlobClient } from '@offshoot/blob-cache';
import type { Bus } from '@offshoot/bus';
import type { Redis } from '@offshoot/redis';
import type { Logger } from '@offshoot/telemetry';
import type { Guard } from './access/guard';
import type { Spending } from './access/spending';
import type { Act } from './dispatcher';
import type { Router } from './router';
import type { Secrets } from './secrets/secrets';
import type { Upstream } from './upstream';

/** What the operations that are made of other operations work with. */
export interface Kit {
  act: Act;
  bus: Bus;
  router: Router;
  guard: Guard;
  spending: Spending;
  secrets: Secrets;
  redis: Redis;
  upstream: Upstream;
  blobs: BlobClient;
  log: Logger;
  /** `OFFSHOOT_TIMEOUT_SCALE`. */
  scale: number;
}
