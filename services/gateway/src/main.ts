import { BlobClient } from '@offshoot/blob-cache';
import { imageCacheCalls } from '@offshoot/contracts';
import { openRedis } from '@offshoot/redis';
import { redisUrl, repeat, runService, secret } from '@offshoot/service';
import * as z from 'zod';
import { Audit } from './access/audit';
import { Clearance } from './access/clearance';
import { Guard } from './access/guard';
import { Keys } from './access/keys';
import { Leashes } from './access/leashes';
import { accessOperations } from './access/operations';
import { Projects } from './access/projects';
import { Spending } from './access/spending';
import { Tokens } from './access/tokens';
import { serveArtifacts } from './artifacts';
import { serveEvents } from './console/events';
import { servePages } from './console/pages';
import { Diffs } from './diff/diffs';
import { Dispatcher, type Act, type OwnOperations } from './dispatcher';
import { openE2bDoor } from './e2b/door';
import { grade } from './grading/grade';
import { GroupExecs } from './group-execs';
import { History } from './history';
import { openHttpDoor } from './http-door';
import { Idempotency } from './idempotency';
import { openNatsDoor } from './nats-door';
import { PortGate } from './proxy/gate';
import { openProxy } from './proxy/server';
import { proxyIdentity, proxySettings, proxyUrlOf } from './proxy/settings';
import { visitsAt } from './proxy/visits';
import { Router } from './router';
import { Secrets } from './secrets/secrets';
import { relayStreams } from './stream-relay';
import { Traces } from './traces';
import { Transfers } from './transfers';
import { Upstream } from './upstream';
import { wakerOf } from './waker';

const AUDIT_EVERY_MS = 1000;
const CHECK_EVERY_MS = 2000;
const SWEEP_EVERY_MS = 10_000;

const schema = z.object({
  OFFSHOOT_API_KEY: secret,
  OFFSHOOT_CLUSTER_TOKEN: secret,
  OFFSHOOT_REDIS_URL: redisUrl,
  /** Encrypts secrets. Without it there are none. */
  OFFSHOOT_SECRETS_KEY: secret.optional(),
  /** Where clients reach the API, for the links of artifacts. */
  OFFSHOOT_PUBLIC_URL: z.url({ protocol: /^https?$/ }).optional(),
  ...proxySettings,
});

await runService(
  'gateway',
  schema,
  async ({ settings, bus, log, app, server, url }) => {
    const { OFFSHOOT_TIMEOUT_SCALE: scale, OFFSHOOT_API_KEY: rootKey } = settings;
    const tls = proxyIdentity(settings);
    const proxyUrl = proxyUrlOf(settings, tls !== undefined);
    const redis = await openRedis(settings.OFFSHOOT_REDIS_URL, scale, log);
    const [projects, keys, audit] = [new Projects(redis), new Keys(redis), new Audit(redis)];
    const guard = new Guard(rootKey, keys, projects, audit);
    const spending = new Spending(bus, audit);
    const clearance = new Clearance(guard, projects, spending, audit);
    const leashes = new Leashes();
    const router = new Router(
      bus,
      scale,
      wakerOf(guard, () => dispatcher),
    );
    const traces = new Traces(bus, scale);
    const tokens = new Tokens(rootKey);
    const gate = new PortGate({ bus, guard, router, tokens, proxyUrl });
    const secrets = new Secrets(bus, redis, settings.OFFSHOOT_SECRETS_KEY);
    const { OFFSHOOT_CLUSTER_TOKEN: clusterToken } = settings;
    const locate = async () => (await bus.call(imageCacheCalls.locate, {})).replicas;
    const blobs = new BlobClient({ locate, clusterToken, timeoutScale: scale });
    const publicUrl = settings.OFFSHOOT_PUBLIC_URL?.replace(/\/$/, '') ?? url;
    const upstream = new Upstream(clusterToken);
    const act: Act = (...call) => dispatcher.act(...call);
    const kit = { act, bus, router, spending, upstream, log, scale };
    const [history, diffs, groupExecs] = [new History(kit), new Diffs(kit), new GroupExecs(kit)];
    const own: OwnOperations = {
      'group.exec': (request, context) => groupExecs.page(request, context),
      'sandbox.grade': (request, context) => grade(kit, request, context),
      'history.diff': (request, context) => diffs.list(request, context),
      'history.patch': (request, context) => diffs.patch(request, context),
      'history.record': (request, context) => history.record(request, context),
      ...accessOperations({ projects, keys, audit, spending, router }),
      ...secrets.operations,
      ...serveArtifacts(app, { bus, router, guard, tokens, blobs, publicUrl }),
      'trace.get': ({ traceId }, { project }) => traces.get(project, traceId),
      'port.url': (request, { principal }) => gate.issue(request, principal),
    };
    const idempotency = new Idempotency(redis, scale);
    const dispatcher: Dispatcher = new Dispatcher({
      bus,
      guard,
      clearance,
      idempotency,
      router,
      secrets,
      history,
      own,
    });

    const { OFFSHOOT_HOST: host, OFFSHOOT_PROXY_PORT: port } = settings;
    const visitParts = { gate, leashes, upstream, log };
    const proxy =
      proxyUrl && port !== undefined
        ? await openProxy(visitsAt(proxyUrl, visitParts), { host, port, tls })
        : undefined;
    const natsDoor = openNatsDoor(bus, dispatcher, log);
    const transfers = new Transfers({ guard, clearance, leashes, bus, router, upstream });
    // It comes first, since a request that names a guest's port may have any path.
    const e2bDoor = openE2bDoor(app, {
      dispatcher,
      guard,
      gate,
      leashes,
      router,
      tokens,
      transfers,
      redis,
      log,
      scale,
      publicUrl,
      proxyUrl,
      visits: visitsAt(new URL(publicUrl), visitParts),
    });
    openHttpDoor(app, dispatcher);
    const endEventStreams = serveEvents(app, { bus, guard, leashes });
    servePages(app);
    relayStreams(app, server, { guard, transfers, log });

    const loops = [
      repeat('writing the audit log', AUDIT_EVERY_MS, log, () => audit.flush()),
      repeat('checking open connections', CHECK_EVERY_MS, log, () => leashes.check()),
      repeat('forgetting the tokens of deleted sandboxes', SWEEP_EVERY_MS, log, e2bDoor.sweep),
      repeat('checking budgets', CHECK_EVERY_MS, log, async () =>
        spending.enforce(await projects.all()),
      ),
    ];

    return {
      ready: () => redis.status === 'ready',
      drain() {
        proxy?.close();
        endEventStreams();
        return Promise.resolve();
      },
      drainDoor: (graceMs) => natsDoor.drain(graceMs),
      async stop() {
        // They may be waiting for a service that has stopped, and each of their steps stands alone.
        for (const loop of loops) void loop.stop();
        await audit.flush().catch((err: unknown) => log.warn({ err }, 'audit entries are lost'));
        redis.disconnect();
      },
    };
  },
  { isPublic: true },
);
