import { logFailure } from '@offshoot/bus';
import { OffshootError, parseQuery, token as plainName } from '@offshoot/contracts';
import type { Request, Response } from 'express';
import * as z from 'zod';
import { Denial, holds } from '../../access/principal';
import { envdSubject, type EnvdTokens } from '../envd-tokens';
import { mayMeanGone, sendFailure, sendGone, sendJson, unsupported } from '../failures';
import { sendFile } from '../guest-files';
import { admitted, admitToken, type E2bParts } from '../parts';
import { E2B_HEADERS } from '../wire';
import { sendRpcFailure, serveRpc, type Method } from './connect';
import { filesystemMethods } from './filesystem';
import { processMethods } from './process';
import { receiveFiles } from './uploads';
import { watchMethods } from './watches';

const text = z.string().optional();
const fileQuery = z.strictObject({
  path: text,
  username: text,
  signature: text,
  signature_expiration: z
    .string()
    .regex(/^-?\d{1,15}$/, 'must be a whole number')
    .optional(),
});

/** A signed URL is for any page to use, and no cookie opens it. */
const FOR_ANY_PAGE = {
  'access-control-allow-origin': '*',
  'access-control-allow-methods': 'GET, POST',
  'access-control-allow-headers': '*',
};

const under = (service: string, methods: Record<string, Method>) =>
  Object.entries(methods).map(([name, method]) => [`POST /${service}/${name}`, method] as const);

/** The SDKs expect a user who has no account to be refused as a login is. */
function asE2bError(error: OffshootError): OffshootError {
  const isNoUser =
    error.code === 'invalid_request' && error.message.startsWith('there is no user "');
  return isNoUser ? new OffshootError('unauthenticated', error.message) : error;
}

/** Answers for the daemon that E2B has in each guest: health, commands and files. */
export function serveEnvd(parts: E2bParts, envdTokens: EnvdTokens) {
  const { gate, router, guard, leashes, log } = parts;
  const methods = new Map<string, Method>([
    ...under('process.Process', processMethods()),
    ...under('filesystem.Filesystem', { ...filesystemMethods, ...watchMethods(parts.redis) }),
  ]);

  /** Waits for the end of an operation that is under way. */
  async function isRunning(id: string, wakes = false): Promise<boolean> {
    const sandbox = plainName.safeParse(id).success ? (await gate.find(id))?.sandbox : undefined;
    if (!sandbox || sandbox.state === 'running') return sandbox !== undefined;
    if (sandbox.parked) return true;
    return router.locateRunning(sandbox.project, id, wakes).then(
      () => true,
      (error: unknown) => (mayMeanGone(error) ? false : Promise.reject(error as Error)),
    );
  }

  /** Its bearer reaches this sandbox alone. */
  async function admit(id: string, token: string | undefined) {
    const { principal } = await admitToken(parts, envdSubject(id), token);
    return admitted(parts, { ...principal, sandboxId: id });
  }

  async function files(
    id: string,
    token: string | undefined,
    request: Request,
    response: Response,
  ) {
    const asked = { ...(await admit(id, token)), request, response };
    const { path, username } = parseQuery(fileQuery, request.url);
    const place = { id, user: username || undefined };
    if (request.method === 'GET') return sendFile(parts, asked, { ...place, path: path ?? '' });
    sendJson(response, 200, await receiveFiles(parts, asked, { ...place, path }));
  }

  /** A stream that has begun is cut, and the SDK then learns why from `/health`. */
  async function guarded(
    id: string,
    response: Response,
    send: typeof sendFailure,
    work: () => Promise<void>,
  ) {
    try {
      await work();
    } catch (thrown) {
      response.req.unpipe().resume();
      if (response.destroyed) return;
      if (mayMeanGone(thrown) && !(await isRunning(id))) return sendGone(response, id);
      send(response, asE2bError(logFailure(log, response.req.path, thrown)));
    }
  }

  async function named(id: string, request: Request, response: Response): Promise<void> {
    const route = `${request.method} ${request.path}`;
    const token = request.get(E2B_HEADERS.accessHeader);
    if (route === 'GET /health') {
      const wakes = await admit(id, token).then(
        ({ principal }) => holds(principal, 'exec'),
        () => false,
      );
      return (await isRunning(id, wakes)) ? sendJson(response, 204) : sendGone(response, id);
    }
    if (route === 'GET /files' || route === 'POST /files') {
      if (token === undefined) return signed(request, response);
      return guarded(id, response, sendFailure, () => files(id, token, request, response));
    }
    return guarded(
      id,
      response,
      (_, error) => sendRpcFailure(response, error),
      async () => {
        const caller = await admit(id, token);
        const method = methods.get(route);
        if (!method)
          throw unsupported(route.slice(0, 100), "this route of E2B's daemon has no counterpart");
        const { keyId } = caller.principal;
        leashes.hold(keyId, () => guard.stillAdmits(keyId), response);
        await serveRpc(method, { ...caller, id }, request, response);
      },
    );
  }

  async function signed(request: Request, response: Response): Promise<void> {
    const { method } = request;
    response.set(FOR_ANY_PAGE);
    if (method === 'OPTIONS') return sendJson(response, 204);
    if (method !== 'GET' && method !== 'POST')
      throw unsupported(`${method} /files`, 'use GET or POST');
    const query = parseQuery(fileQuery, request.url);
    const { path = '', username = '', signature, signature_expiration: expiration } = query;
    if (signature === undefined)
      throw new Denial('unauthenticated', 'there is no access token and no signature');
    if (Number(expiration) * 1000 < Date.now())
      throw new Denial('unauthenticated', 'signature is already expired');
    const operation = method === 'GET' ? 'read' : 'write';
    const signer = await envdTokens.signerOf({ path, operation, username, expiration, signature });
    if (!signer) throw new Denial('unauthenticated', 'the signature is wrong');
    const { id, token } = signer;
    return guarded(id, response, sendFailure, () => files(id, token, request, response));
  }

  return { named, signed };
}
