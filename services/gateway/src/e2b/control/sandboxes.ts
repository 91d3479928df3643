import {
  environment,
  hasCode,
  labels,
  OffshootError,
  stateError,
  type Sandbox,
} from '@offshoot/contracts';
import * as z from 'zod';
import { holds } from '../../access/principal';
import type { EnvdTokens } from '../envd-tokens';
import type { E2bParts } from '../parts';
import { ourName } from '../wire';
import { egressFields, headersOf, ingressOf, networkFields, policyOf } from './network';
import { paging, refused, wholeNumber, type Asked, type Handler, type Routes } from './route';
import { infoOf, listedOf, metricOf, namesOf, stateOf } from './sandbox-shapes';

/** The SDKs would fall back to E2B's own domain, and send a sandbox's traffic there. */
const NO_DOMAIN = 'no-port-proxy.invalid';

/** In seconds, and from here on in milliseconds. A timeout of 0 ends the sandbox at once. */
const timeout = z
  .int()
  .min(0)
  .max(365 * 24 * 3600)
  .transform((seconds) => Math.max(1, seconds * 1000));

const creation = z
  .strictObject({
    templateID: z.string(),
    timeout: timeout.prefault(300),
    cpuCount: z.int().optional(),
    memoryMB: z.int().optional(),
    metadata: labels.optional(),
    envVars: environment.optional(),
    allow_internet_access: z.boolean().optional(),
    network: networkFields.default({}),
    autoPause: z.boolean().default(false),
    autoPauseMemory: z.boolean().default(true),
    autoResume: z.strictObject({ enabled: z.boolean() }).default({ enabled: false }),
    volumeMounts: z.array(z.strictObject({ name: z.string(), path: z.string() })).optional(),
    /** The SDK sends the token that it is given, whichever it asked for. */
    secure: z.boolean().optional(),
    /** The SDK itself starts the template's `mcp-gateway` with it. */
    mcp: z.unknown().optional(),
    iam: refused('sandboxes have no workload identity'),
    pausedRetentionSeconds: refused('a paused sandbox is kept until it is killed'),
  })
  .refine(
    (body) => body.autoPauseMemory || !body.autoResume.enabled,
    'autoResume needs autoPauseMemory',
  );

const connection = z.strictObject({
  timeout: timeout.prefault(300),
  memory: z.boolean().default(true),
  cpuCount: refused("a sandbox's size is fixed"),
  memoryMB: refused("a sandbox's size is fixed"),
});

/** It is a form, whose names and values are percent-encoded once more. */
const metadataFilter = z.string().transform((form, context) => {
  try {
    const pairs = [...new URLSearchParams(form)];
    return Object.fromEntries(
      pairs.map((pair) => pair.map(decodeURIComponent) as [string, string]),
    );
  } catch {
    context.addIssue({ code: 'custom', message: 'is not percent-encoded' });
    return z.NEVER;
  }
});

/** Throws as for a sandbox that is not there, unless E2B has a word for its state. */
async function get({ call, id }: Asked): Promise<Sandbox> {
  const sandbox = await call('sandbox.get', { id });
  if (stateOf(sandbox)) return sandbox;
  throw new OffshootError('not_found', stateError(sandbox, 'running or paused').message);
}

const list: Handler = async ({ call, query }) => {
  const { state, metadata, template, startedAfter, order, limit, nextToken } = query({
    state: z
      .string()
      .transform((text) => [...new Set(text.split(','))])
      .pipe(z.array(z.enum(['running', 'paused'])))
      .optional(),
    metadata: metadataFilter.optional(),
    template: z.string().optional(),
    startedAfter: z.string().optional(),
    order: z.enum(['asc', 'desc']).default('desc'),
    ...paging,
  });
  const { sandboxes, next } = await call('sandbox.list', {
    state: state?.includes('running') === false ? 'paused' : undefined,
    labels: metadata,
    limit,
    template: template && ourName(template),
    createdSince: startedAfter,
    newestFirst: order === 'desc',
    after: nextToken,
  });
  const isWanted = (of: ReturnType<typeof stateOf>) => of && (state?.includes(of) ?? true);
  return [200, sandboxes.filter((each) => isWanted(stateOf(each))).map(listedOf), next];
};

export function sandboxRoutes(parts: E2bParts, envdTokens: EnvdTokens): Routes {
  const domain = parts.proxyUrl?.host ?? NO_DOMAIN;

  /** The traffic token is given for public sandboxes too, since the interpreter's port needs it. */
  const handleOf = async (sandbox: Sandbox, { principal }: Asked) => ({
    ...namesOf(sandbox),
    domain,
    envdAccessToken: await envdTokens.issue(sandbox.id, principal),
    trafficAccessToken: holds(principal, 'exec')
      ? parts.gate.issueForAllPorts(sandbox.id, principal)
      : undefined,
  });

  const create: Handler = async (asked) => {
    const { network, ...body } = await asked.body(creation);
    const template = ourName(body.templateID);
    const sandbox = await asked.call('sandbox.create', {
      template,
      vcpus: body.cpuCount,
      memoryMib: body.memoryMB,
      labels: body.metadata,
      env: { E2B_SANDBOX: 'true', E2B_TEMPLATE_ID: template, ...body.envVars },
      timeoutMs: body.timeout,
      onTimeout: body.autoPause ? 'pause' : 'delete',
      diskOnlyOnTimeout: !body.autoPauseMemory,
      autoResume: body.autoResume.enabled,
      network: policyOf(network, body.allow_internet_access),
      headers: headersOf(network),
      ingress: ingressOf(network),
      volumes: body.volumeMounts,
    });
    // Nobody will ever learn its id.
    if (asked.response.destroyed)
      return void (await asked.call('sandbox.delete', { id: sandbox.id }));
    return [201, await handleOf(sandbox, asked)];
  };

  const connect: Handler = async (asked) => {
    const { call, id } = asked;
    const { timeout: timeoutMs, memory } = await asked.body(connection);
    let sandbox = await get(asked);
    if (sandbox.state !== 'running' && !sandbox.parked) {
      try {
        const hasMemory = !sandbox.diskOnly;
        sandbox = await call('sandbox.resume', { id, timeoutMs });
        if (!memory && hasMemory) {
          await call('sandbox.pause', { id, diskOnly: true });
          sandbox = await call('sandbox.resume', { id });
        }
        return [201, await handleOf(sandbox, asked)];
      } catch (error) {
        // Another caller may have resumed it meanwhile.
        if (!hasCode(error, 'wrong_state')) throw error;
        sandbox = await get(asked);
        if (sandbox.state !== 'running') throw error;
      }
    }
    if (sandbox.deadline !== null && Date.parse(sandbox.deadline) < Date.now() + timeoutMs) {
      await call('sandbox.timeout', { id, timeoutMs });
    }
    return [200, await handleOf(sandbox, asked)];
  };

  return {
    'POST /sandboxes': create,
    'POST /v2/sandboxes': create,
    'POST /sandboxes/:id/connect': connect,
    'POST /v2/sandboxes/:id/connect': connect,
    'GET /v2/sandboxes': list,
    'GET /sandboxes/:id': async (asked) => [200, { ...infoOf(await get(asked)), domain }],

    async 'DELETE /sandboxes/:id'({ call, id }) {
      await call('sandbox.get', { id });
      await call('sandbox.delete', { id });
      return [204];
    },

    async 'POST /sandboxes/:id/pause'({ call, id, body }) {
      const { memory } = await body(
        z.strictObject({
          memory: z.boolean().default(true),
          requireHealthyGuest: z.literal(false, 'true is not supported').optional(),
        }),
      );
      await call('sandbox.pause', { id, diskOnly: !memory });
      return [204];
    },

    async 'POST /sandboxes/:id/timeout'({ call, id, body }) {
      await call('sandbox.timeout', {
        id,
        timeoutMs: (await body(z.strictObject({ timeout }))).timeout,
      });
      return [204];
    },

    /** All the forks start, or none does. */
    async 'POST /sandboxes/:id/fork'(asked) {
      const { count, timeout: timeoutMs } = await asked.body(
        z.strictObject({ count: z.int().optional(), timeout: timeout.prefault(15) }),
      );
      const { id, ingress } = await get(asked);
      const { sandboxes } = await asked.call('sandbox.fork', { id, count, timeoutMs, ingress });
      const handles = await Promise.all(sandboxes.map((child) => handleOf(child, asked)));
      return [201, handles.map((sandbox) => ({ sandbox }))];
    },

    async 'GET /sandboxes/:id/metrics'(asked) {
      const second = wholeNumber.optional();
      const { start = 0, end = Infinity } = asked.query({ start: second, end: second });
      const sandbox = await get(asked);
      const { samples } = await asked.call('sandbox.metrics', { id: sandbox.id });
      const metrics = samples.flatMap((sample) => metricOf(sandbox, sample));
      return [200, metrics.filter(({ timestampUnix: at }) => start <= at && at <= end)];
    },

    async 'PUT /sandboxes/:id/network'(asked) {
      const egress = await asked.body(
        z.strictObject({ ...egressFields, allow_internet_access: z.boolean().optional() }),
      );
      const { id, headers: had } = await get(asked);
      const rules = headersOf(egress) ?? [];
      await asked.call('sandbox.update', {
        id,
        network: policyOf(egress, egress.allow_internet_access),
        headers: rules.length > 0 || had !== null ? rules : undefined,
      });
      return [204];
    },
  };
}
