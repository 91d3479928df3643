import type { ServerResponse } from 'node:http';
import { hasCode, ignoring, OffshootError } from '@offshoot/contracts';

/** Once a body has begun, only a broken connection can tell the client that it is incomplete. */
export function sendJson(response: ServerResponse, status: number, body?: unknown): void {
  if (response.writableEnded) return;
  if (response.headersSent) return void response.destroy();
  response.statusCode = status;
  // The SDKs repeat a 429 only if they are told when.
  if (status === 429) response.setHeader('retry-after', '1');
  if (body === undefined) return void response.end();
  response.setHeader('content-type', 'application/json').end(JSON.stringify(body));
}

/** The SDKs read the status from the body too. */
export function sendFailure(response: ServerResponse, error: OffshootError): void {
  const code = error.code === 'sandbox_lost' ? 404 : error.status;
  const message = error.message.replace('"Authorization: Bearer KEY"', '"X-API-Key: KEY"');
  sendJson(response, code, { code, message });
}

/** What E2B's proxy answers for a sandbox that does not run, whatever the reason. */
export const sendGone = (response: ServerResponse, sandboxId: string) =>
  sendJson(response, 502, { code: 502, message: 'The sandbox was not found', sandboxId });

/** Whether a sandbox that does not run could be the reason. */
export const mayMeanGone = (error: unknown): boolean =>
  hasCode(error, 'not_found', 'wrong_state', 'sandbox_lost');

export function sendPortFailure(
  response: ServerResponse,
  error: OffshootError,
  { id: sandboxId, port }: { id: string; port: number },
  isGone: boolean,
): void {
  if (isGone || mayMeanGone(error)) return sendGone(response, sandboxId);
  const isDenied = error.code === 'unauthenticated';
  const code = isDenied ? 403 : error.status;
  const message = isDenied
    ? error.message.replace(/;.*/, '; send the traffic token in e2b-traffic-access-token')
    : error.message;
  sendJson(response, code, { code, message, sandboxId, port });
}

export const unsupported = (what: string, why: string) =>
  new OffshootError('unsupported', `${what} is not supported: ${why}`);

/** Gives undefined in place of `not_found`. */
export const ifThere = <T>(attempt: Promise<T>): Promise<T | undefined> =>
  attempt.catch(ignoring('not_found'));
