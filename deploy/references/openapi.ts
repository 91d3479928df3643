import {
  api,
  artifactRoute,
  routeOf,
  streamRoutes,
  TUNNEL_PROTOCOL,
  type OperationName,
} from '@offshoot/contracts';
import type { z } from 'zod';
import {
  components,
  HEADERS,
  idOf,
  INFO,
  inputSchema,
  OPERATIONS,
  ref,
  replyId,
  requestId,
  success,
  type JsonSchema,
} from './schemas';

const DIALECT = 'draft-2020-12';
const BYTES = { 'application/octet-stream': {} };

const json = (schema: JsonSchema) => ({ 'application/json': { schema } });
const header = (name: keyof typeof HEADERS) => ({ $ref: `#/components/parameters/${name}` });
const orFailure = (responses: object) => ({
  ...responses,
  default: { $ref: '#/components/responses/Failure' },
});
const replies = (schema: JsonSchema) =>
  orFailure({ 200: { description: 'The result.', content: json(schema) } });

const operation = (name: OperationName) => ({
  operationId: idOf(name),
  summary: name,
  tags: name.split('.', 1),
  parameters: [...(api[name].changes ? [header('Idempotency-Key')] : []), header('traceparent')],
  requestBody: { required: true, content: json(ref(requestId(name))) },
  responses: replies(ref(replyId(name))),
});

function stream(name: string, { query }: { query: z.ZodType }, summary: string) {
  const { properties = {}, required = [] } = inputSchema(query, DIALECT);
  const parameters = Object.entries(properties).map(([field, schema]) => ({
    name: field,
    in: 'query',
    required: required.includes(field),
    schema,
  }));
  return { operationId: idOf(name), summary, tags: name.split('.', 1), parameters };
}

function streamPaths() {
  const { download, upload, uploadByDigest, tunnel } = streamRoutes;
  const sends = { requestBody: { required: true, content: BYTES } };
  const description = 'The bytes. A failure after the first breaks the connection.';
  const receives = { responses: orFailure({ 200: { description, content: BYTES } }) };
  const upgrade = `With "Connection: Upgrade" and "Upgrade: ${TUNNEL_PROTOCOL}", reaches a guest's port`;
  return {
    [download.path]: {
      get: { ...stream('file.download', download, "Reads a guest's file"), ...receives },
      put: {
        ...stream('file.upload', upload, "Replaces a guest's file, once all has arrived"),
        ...sends,
        responses: replies(success(ref('FileEntry'))),
      },
    },
    [uploadByDigest.path]: {
      put: {
        ...stream('upload.content', uploadByDigest, 'Takes a file for a pull or a build'),
        ...sends,
        responses: replies(ref(replyId('upload.write'))),
      },
    },
    [tunnel.path]: {
      get: {
        ...stream('port.tunnel', tunnel, upgrade),
        responses: orFailure({ 101: { description: "The connection carries the port's bytes." } }),
      },
    },
    [artifactRoute.path]: {
      get: {
        ...stream('artifact.download', artifactRoute, "An artifact's link"),
        ...receives,
        security: [],
      },
    },
  };
}

/** The HTTP door. */
export const openApi = () => ({
  openapi: '3.1.0',
  info: INFO,
  servers: [{ url: '{gateway}', variables: { gateway: { default: 'https://127.0.0.1:7700' } } }],
  security: [{ apiKey: [] }],
  paths: {
    ...Object.fromEntries(OPERATIONS.map((name) => [routeOf(name), { post: operation(name) }])),
    ...streamPaths(),
  },
  components: {
    securitySchemes: { apiKey: { type: 'http', scheme: 'bearer' } },
    parameters: Object.fromEntries(
      Object.entries(HEADERS).map(([name, rest]) => [name, { name, in: 'header', ...rest }]),
    ),
    responses: {
      Failure: { description: 'The status follows from the code.', content: json(ref('Failure')) },
    },
    schemas: components(DIALECT),
  },
});
