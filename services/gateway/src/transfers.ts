import type { IncomingMessage } from 'node:http';
import type { Duplex, Readable } from 'node:stream';
import type { Bus } from '@offshoot/bus';
import { imageCacheCalls, parseQuery, streamRoutes } from '@offshoot/contracts';
import type { Clearance } from './access/clearance';
import type { Guard } from './access/guard';
import type { Connection, Leashes } from './access/leashes';
import type { Principal } from './access/principal';
import { STREAM_RULES, type StreamName } from './access/rules';
import type { Router } from './router';
import { answerTo, refusal, unreachable, type Target, type Upstream } from './upstream';

interface Parts {
  guard: Guard;
  clearance: Clearance;
  leashes: Leashes;
  bus: Bus;
  router: Router;
  upstream: Upstream;
}

/** Who asks for one of `streamRoutes`, and with what query. */
export interface Transfer {
  principal: Principal;
  /** From its "?" on. */
  query: string;
  /** The transfer ends with this, and this ends with the key. */
  client: Connection;
}

type Take<T> = (answer: IncomingMessage) => Promise<T>;

const accepted = async (answer: IncomingMessage) =>
  answer.statusCode === 200 ? answer : refusal(answer);

/** The one path of bulk bytes, for every door: checks a request, and sends its twin to where it is served. */
export class Transfers {
  constructor(private readonly parts: Parts) {}

  download<T>(transfer: Transfer, take: Take<T>): Promise<T> {
    return this.relay('download', transfer, async (target) =>
      take(await accepted(await answerTo(this.parts.upstream.request(target, 'GET').end()))),
    );
  }

  /** A `body` that fails breaks the transfer off. After a refusal, it is left unread. */
  upload<T>(
    stream: 'upload' | 'uploadByDigest',
    { body, length, ...transfer }: Transfer & { body: Readable; length?: string },
    take: Take<T>,
  ): Promise<T> {
    // A service that closed after refusing would reset the connection, and lose its reason.
    const headers = {
      connection: 'keep-alive',
      ...(length !== undefined && { 'content-length': length }),
    };
    return this.relay(stream, transfer, async (target) => {
      if (body.errored) throw body.errored;
      const request = this.parts.upstream.request(target, 'PUT', headers);
      body.once('error', (error) => request.destroy(error));
      try {
        return await take(await accepted(await answerTo(body.pipe(request))));
      } catch (error) {
        throw body.errored ?? error;
      } finally {
        body.unpipe(request);
        request.destroy();
      }
    });
  }

  tunnel(transfer: Transfer, take: (guest: Duplex) => void): Promise<void> {
    return this.relay('tunnel', transfer, async (target) =>
      take(await this.parts.upstream.tunnel(target)),
    );
  }

  private async relay<T>(
    stream: StreamName,
    { principal, query, client }: Transfer,
    work: (target: Target) => Promise<T>,
  ): Promise<T> {
    const { guard, clearance, leashes } = this.parts;
    const [route, rule] = [streamRoutes[stream], STREAM_RULES[stream]];
    guard.permit(principal, rule.name, rule);
    const request = parseQuery(route.query, query) as { id?: string };
    const errand = { principal, name: rule.name, rule, request };
    const project = await clearance.projectOf(errand);
    return clearance.carryOut(errand, async () => {
      const origin = await this.locate(project, request.id);
      if (origin === null) throw unreachable();
      leashes.hold(principal.keyId, () => guard.stillAdmits(principal.keyId), client);
      return work({ url: `${origin}${route.path}${query}`, project, client });
    });
  }

  private async locate(project: string, id: string | undefined) {
    if (id !== undefined) return (await this.parts.router.locateRunning(project, id)).nodeUrl;
    return (await this.parts.bus.call(imageCacheCalls.locate, {})).url;
  }
}
