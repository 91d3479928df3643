import * as z from 'zod';
import { count, durationMs, reference, text, timestamp, token } from '../fields';
import { usd } from '../money';
import { changes, reads } from './operation';

/** The project of the root key, which always exists. */
export const DEFAULT_PROJECT = 'default';

export const SCOPES = [
  'read',
  'exec',
  'sandboxes',
  'templates',
  'secrets',
  'usage',
  'admin',
  'operator',
] as const;
export type Scope = (typeof SCOPES)[number];

/** Null means no limit. */
const limit = count.nullable();
const quotaFields = {
  /** All that are not deleted. */
  sandboxes: limit,
  /** These three count the sandboxes that have a guest. */
  runningSandboxes: limit,
  vcpus: limit,
  memoryMib: limit,
  storageMib: limit,
  requestsPerSecond: z.int().min(1).max(1_000_000).nullable(),
  /** For each calendar month, in UTC. */
  budgetUsd: usd.nullable(),
};
export const quota = z.object(quotaFields);
export type Quota = z.infer<typeof quota>;
/** A field that is left out stays as it is. */
const quotaChange = z.strictObject(quotaFields).partial();

export const guestsInUse = z.object({
  sandboxes: count,
  runningSandboxes: count,
  vcpus: count,
  memoryMib: count,
});
export type GuestsInUse = z.infer<typeof guestsInUse>;

export const project = z.object({ name: z.string(), quota, createdAt: timestamp.nullable() });
export type Project = z.infer<typeof project>;

export const apiKey = z.object({
  id: z.string(),
  project: z.string(),
  name: z.string().nullable(),
  /** Text rather than a closed list, so that a client survives scopes that are added later. */
  scopes: z.array(z.string()),
  /** The only sandbox that it reaches. */
  sandboxId: z.string().nullable(),
  /** The last four characters of its secret. */
  hint: z.string(),
  /** The id of the key that made it. */
  createdBy: z.string(),
  createdAt: timestamp,
  expiresAt: timestamp.nullable(),
  revokedAt: timestamp.nullable(),
});
export type ApiKey = z.infer<typeof apiKey>;

export const AUDIT_KINDS = ['admin', 'resource', 'guest', 'denial'] as const;
export type AuditKind = (typeof AUDIT_KINDS)[number];

export const auditEntry = z.object({
  at: timestamp,
  kind: z.string(),
  /** `root` for the root key. Null if no key was known, or the platform itself acted. */
  keyId: z.string().nullable(),
  operation: z.string(),
  /** The id or the name of what it acted on. */
  target: z.string().nullable(),
  /** `ok`, or an error's code. */
  outcome: z.string(),
  detail: z.string().nullable(),
  /** Like denials in quick succession share an entry. */
  count,
});
export type AuditEntry = z.infer<typeof auditEntry>;

/** The key's own by default. Another takes the scope `operator`. */
export const inProject = { project: reference.optional() };
const pageSize = z.int().min(1).max(1000).default(100);

export const accessApi = {
  'project.create': changes(
    'gateway',
    z.strictObject({ name: token, quota: quotaChange.optional() }),
    project,
  ),
  'project.list': reads('gateway', z.strictObject({}), z.object({ projects: z.array(project) })),
  'quota.get': reads(
    'gateway',
    z.strictObject(inProject),
    z.object({
      project: z.string(),
      quota,
      used: guestsInUse.extend({ storageMib: z.number(), spentUsd: z.string() }),
    }),
  ),
  'quota.set': changes('gateway', quotaChange.extend(inProject), project),
  'key.create': changes(
    'gateway',
    z.strictObject({
      ...inProject,
      name: text(128).min(1).optional(),
      scopes: z.array(z.enum(SCOPES)).min(1).max(64).optional(),
      sandboxId: reference.optional(),
      expiresInMs: durationMs.optional(),
    }),
    /** No later call shows the secret. */
    apiKey.extend({ secret: z.string() }),
  ),
  /** Oldest first. */
  'key.list': reads(
    'gateway',
    z.strictObject({ ...inProject, limit: pageSize, after: reference.optional() }),
    z.object({ keys: z.array(apiKey), next: z.string().nullable() }),
  ),
  'key.revoke': changes('gateway', z.strictObject({ id: reference }), apiKey),
  /** Newest first. */
  'audit.list': reads(
    'gateway',
    z.strictObject({
      ...inProject,
      kind: z.enum(AUDIT_KINDS).optional(),
      limit: pageSize.unwrap().max(500).default(100),
      after: z
        .string()
        .regex(/^[1-9]\d{0,14}-\d{1,15}$/, 'must be the "next" of the page before')
        .optional(),
    }),
    z.object({ entries: z.array(auditEntry), next: z.string().nullable() }),
  ),
};
