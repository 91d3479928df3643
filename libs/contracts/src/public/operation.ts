import type { z } from 'zod';

/** The service that does the work. `vm-host` means the one that runs the sandbox `id`. */
export type Owner =
  'gateway' | 'scheduler' | 'snapshot-store' | 'image-cache' | 'metering' | 'vm-host';

/** One public capability, served on a NATS subject and on an HTTP route. */
export interface Operation<Own extends Owner, Request extends z.ZodType, Result extends z.ZodType> {
  owner: Own;
  /** A changing operation runs once for each `Idempotency-Key`. The others are safe to repeat. */
  changes: boolean;
  request: Request;
  result: Result;
}

const operation =
  (changes: boolean) =>
  <Own extends Owner, Request extends z.ZodType, Result extends z.ZodType>(
    owner: Own,
    request: Request,
    result: Result,
  ): Operation<Own, Request, Result> => ({ owner, changes, request, result });

export const reads = operation(false);
export const changes = operation(true);
