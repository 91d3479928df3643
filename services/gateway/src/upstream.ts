import type { ClientRequest, IncomingMessage } from 'node:http';
import type { Duplex } from 'node:stream';
import { json } from 'node:stream/consumers';
import { OffshootError, openReply, PROJECT_HEADER, TUNNEL_PROTOCOL } from '@offshoot/contracts';
import { requestPeer } from '@offshoot/service';
import * as z from 'zod';
import type { Connection } from './access/leashes';

/** A route on a node or on image-cache, and who waits for it. */
export interface Target {
  url: string;
  project: string;
  /** The request ends when this does. */
  client: Connection;
}

export const unreachable = (cause?: unknown) =>
  new OffshootError('unavailable', 'the service behind the gateway broke off the transfer', {
    cause,
  });

/** Throws the error that a service answered with. */
export async function refusal(answer: IncomingMessage): Promise<never> {
  const body = await json(answer).catch((cause: unknown) => Promise.reject(unreachable(cause)));
  return openReply(body, z.never());
}

export const answerTo = (upstream: ClientRequest) =>
  new Promise<IncomingMessage>((resolve, reject) => {
    upstream.on('error', (cause) => reject(unreachable(cause))).once('response', resolve);
  });

/** Requests for bulk bytes to the services behind the gateway. No connection is used twice. */
export class Upstream {
  constructor(private readonly clusterToken: string) {}

  request({ url, project, client }: Target, method: string, headers = {}): ClientRequest {
    if (client.destroyed) throw unreachable();
    const own = { authorization: `Bearer ${this.clusterToken}`, [PROJECT_HEADER]: project };
    const request = requestPeer(url, { method, agent: false, headers: { ...headers, ...own } });
    const end = () => void request.destroy();
    client.once('close', end);
    // One client may make many requests in turn. A tunnel's has no response.
    request.once('response', (answer) => answer.once('close', () => client.off('close', end)));
    return request;
  }

  /** A connection to a guest's port. */
  tunnel(target: Target): Promise<Duplex> {
    return new Promise((resolve, reject) => {
      const request = this.request(target, 'GET', {
        connection: 'upgrade',
        upgrade: TUNNEL_PROTOCOL,
      });
      request.once('upgrade', (_answer, node, first) => {
        if (first.length > 0) node.unshift(first);
        resolve(node.on('error', () => node.destroy()));
      });
      answerTo(request.end()).then(refusal).catch(reject);
    });
  }
}
