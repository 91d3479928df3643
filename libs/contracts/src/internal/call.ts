import * as z from 'zod';
import { count, token } from '../fields';
import { quota } from '../public/access';
import { api, type OperationName, type OwnedBy } from '../public/api';
import type { Owner } from '../public/operation';

export const INTERNAL_PREFIX = '_offshoot.';

/** A request and reply between services. */
export interface Call<Request extends z.ZodType = z.ZodType, Result extends z.ZodType = z.ZodType> {
  /** `<service>.<verb>`, which also names its span. */
  name: string;
  request: Request;
  result: Result;
}

export const call = <Request extends z.ZodType, Result extends z.ZodType>(
  name: string,
  request: Request,
  result: Result,
): Call<Request, Result> => ({ name, request, result });

/** Calls to a vm-host go to one node. Any other goes to whichever replica takes it. */
export const internalSubject = ({ name }: Call, nodeId?: string) =>
  `${INTERNAL_PREFIX}${name}${nodeId === undefined ? '' : `.${nodeId}`}`;

const caller = z.object({
  project: token,
  /** The same for every retry under one `Idempotency-Key`. The ids of new things derive from it. */
  operationId: token,
  /** For an operation that starts guests. */
  quota: quota.optional(),
  /** The sandbox that it starts is for the gateway's own use. */
  throwaway: z.boolean().optional(),
});
export type Caller = z.infer<typeof caller>;

/** A vm-host's answer when it does not run the sandbox. `interrupted` means that it just did. */
export const absence = z.object({
  absent: z.literal(true),
  interrupted: z.boolean(),
  /** This very poll was waiting, with nothing to read, when this epoch was parked. */
  quietIn: count.optional(),
});
export type Absence = z.infer<typeof absence>;

export const isAbsence = (result: unknown): result is Absence =>
  typeof result === 'object' && result !== null && 'absent' in result;

function forward(name: OperationName) {
  const { owner, request, result } = api[name];
  return call(
    `${owner}.${name}`,
    z.object({ caller, request: request as z.ZodType }),
    owner === 'vm-host' ? z.union([absence, result]) : (result as z.ZodType),
  );
}

const names = Object.keys(api) as OperationName[];

/** Each public operation, as the gateway passes it to its owner. */
export const forwarded = Object.fromEntries(names.map((name) => [name, forward(name)])) as Record<
  OperationName,
  ReturnType<typeof forward>
>;

export const operationsOf = <Own extends Owner>(owner: Own) =>
  names.filter((name): name is OwnedBy<Own> => api[name].owner === owner);
