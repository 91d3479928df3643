import {
  api,
  apiKey,
  artifact,
  auditEntry,
  ERROR_CODES,
  errorBody,
  fileEntry,
  job,
  lifecycleEvent,
  nodeStatus,
  project,
  sandbox,
  template,
  upload,
  type OperationName,
} from '@offshoot/contracts';
import * as z from 'zod';

export type JsonSchema = z.core.JSONSchema.BaseSchema;
export type Dialect = 'draft-2020-12' | 'draft-7';

export const OPERATIONS = Object.keys(api) as OperationName[];

/** What several operations return, so that a generated client has one type for each. */
const SHARED = {
  Sandbox: sandbox,
  Template: template,
  Job: job,
  FileEntry: fileEntry,
  Upload: upload,
  Artifact: artifact,
  Project: project,
  ApiKey: apiKey,
  AuditEntry: auditEntry,
  Node: nodeStatus,
  LifecycleEvent: lifecycleEvent,
};

const pathOf = (id: string) => `#/components/schemas/${id}`;
export const ref = (id: string) => ({ $ref: pathOf(id) });

/** `sandbox.create` is `sandboxCreate`. */
export const idOf = (name: string) =>
  name.replace(/\.(.)/, (_, first: string) => first.toUpperCase());
const typeOf = (name: string) => idOf(name).replace(/^./, (first) => first.toUpperCase());
export const requestId = (name: OperationName) => `${typeOf(name)}Request`;
export const replyId = (name: OperationName) => `${typeOf(name)}Reply`;

function convert(named: Record<string, z.ZodType>, io: 'input' | 'output', target: Dialect) {
  const registry = z.registry<{ id: string }>();
  for (const [id, schema] of Object.entries(named)) registry.add(schema, { id });
  const { schemas } = z.toJSONSchema(registry, {
    io,
    target,
    uri: pathOf,
    override({ jsonSchema }) {
      // A later release may add fields to a result.
      if (io === 'output' && jsonSchema.additionalProperties === false) {
        delete jsonSchema.additionalProperties;
      }
      if (jsonSchema.format === 'date-time') delete jsonSchema.pattern;
      if (jsonSchema.maximum === Number.MAX_SAFE_INTEGER) delete jsonSchema.maximum;
      if (jsonSchema.minimum === Number.MIN_SAFE_INTEGER) delete jsonSchema.minimum;
    },
  });
  return Object.fromEntries(
    Object.entries(schemas).map(([id, { $id, $schema, ...schema }]) => [id, schema as JsonSchema]),
  );
}

/** A request, a query or a header block as a caller writes it. */
export function inputSchema(schema: z.ZodType, dialect: Dialect): JsonSchema {
  return convert({ input: schema }, 'input', dialect).input ?? {};
}

export const success = (result: JsonSchema): JsonSchema => ({
  type: 'object',
  properties: { ok: { type: 'boolean', const: true }, result },
  required: ['ok', 'result'],
});

/** Each operation's request and successful reply, the failure of any, and the types that they share. */
export function components(dialect: Dialect): Record<string, JsonSchema> {
  const code = errorBody.shape.code.describe(
    `Later releases may add codes. Today's are ${Object.keys(ERROR_CODES).join(', ')}.`,
  );
  const replies = OPERATIONS.map((name) => [
    replyId(name),
    z.object({ ok: z.literal(true), result: api[name].result }),
  ]) satisfies [string, z.ZodType][];
  const outputs = {
    ...SHARED,
    Failure: z.object({ ok: z.literal(false), error: errorBody.extend({ code }) }),
    ...Object.fromEntries(replies),
  };
  const requests = OPERATIONS.map(
    (name) => [requestId(name), inputSchema(api[name].request, dialect)] as const,
  );
  return { ...convert(outputs, 'output', dialect), ...Object.fromEntries(requests) };
}

export const HEADERS = {
  'Idempotency-Key': {
    description: 'For 24 hours a call with this key runs once, and a repeat gets its result.',
    schema: { type: 'string', minLength: 1, maxLength: 256 },
  },
  traceparent: {
    description: "A W3C trace context, which the platform's spans continue.",
    schema: { type: 'string' },
  },
};

export const INFO = {
  title: 'Offshoot',
  /** The `v1` of every route and subject. */
  version: '1',
  description:
    "MicroVM sandboxes for agents. A request may also be refused for what a schema cannot say, such as two fields that exclude each other. The manual's page on the API gives each operation's meaning.",
};
