import { createHash } from 'node:crypto';
import { posix } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { BlobClient } from '@offshoot/blob-cache';
import type { Bus } from '@offshoot/bus';
import {
  artifactRoute,
  derivedId,
  noSuch,
  OffshootError,
  parseQuery,
  snapshotStoreCalls,
  vmHostCalls,
  type Artifact,
  type ParsedRequestOf,
} from '@offshoot/contracts';
import type { Express, Request, Response } from 'express';
import type { Guard } from './access/guard';
import { Denial, type Principal } from './access/principal';
import { grantOf, type Tokens } from './access/tokens';
import type { Context, OwnOperations } from './dispatcher';
import type { Router } from './router';

interface Parts {
  bus: Pick<Bus, 'call'>;
  router: Router;
  guard: Guard;
  tokens: Tokens;
  blobs: Pick<BlobClient, 'origin'>;
  /** Where clients reach the API. */
  publicUrl: string;
}

/** The last piece is held back until the whole is known to be right, so damage never looks like success. */
async function* verified(pieces: AsyncIterable<Uint8Array>, { id, sha256 }: Artifact) {
  const hash = createHash('sha256');
  let held: Uint8Array | undefined;
  for await (const piece of pieces) {
    if (held) yield held;
    hash.update((held = piece));
  }
  if (hash.digest('hex') !== sha256)
    throw new OffshootError('corrupt', `artifact ${id} is damaged`);
  if (held) yield held;
}

/** Exports files from sandboxes, and serves them by signed links. */
export function serveArtifacts(app: Express, parts: Parts) {
  const { bus, router, guard, tokens, blobs, publicUrl } = parts;

  async function get(project: string, id: string): Promise<Artifact> {
    const found = await bus.call(snapshotStoreCalls.artifact, { project, id });
    if (found) return found;
    throw noSuch('artifact', id);
  }

  function linked(artifact: Artifact, principal: Principal, expiresInMs: number) {
    const [{ id }, { project }] = [artifact, principal];
    const grant = grantOf(principal, expiresInMs);
    const query = new URLSearchParams({
      project,
      id,
      token: tokens.sign(['artifact', project, id], grant),
    });
    const url = `${publicUrl}${artifactRoute.path}?${query.toString()}`;
    return { ...artifact, url, expiresAt: new Date(grant.expiresMs).toISOString() };
  }

  async function create(
    request: ParsedRequestOf<'artifact.create'>,
    { project, operationId }: Context,
  ) {
    const id = derivedId(operationId, 'artifact');
    const earlier = await bus.call(snapshotStoreCalls.artifact, { project, id });
    if (earlier) return earlier;
    const { id: sandboxId, user } = request;
    const asked = { project, id: sandboxId, path: request.path, user };
    const { blob, path, isFolder } = await router.deliver(project, sandboxId, (nodeId) =>
      bus.call(vmHostCalls.exportPath, asked, nodeId),
    );
    const own = (posix.basename(path) || 'root')
      .slice(0, 250)
      .replace(/\p{Cc}|\p{Surrogate}/gu, '_');
    const artifact: Artifact = {
      id,
      name: request.name ?? own + (isFolder ? '.tar' : ''),
      sandboxId,
      path,
      kind: isFolder ? 'folder' : 'file',
      createdAt: new Date().toISOString(),
      sizeBytes: blob.sizeBytes,
      sha256: blob.digest.replace('sha256:', ''),
    };
    return bus.call(snapshotStoreCalls.addArtifact, { project, artifact });
  }

  async function download(request: Request, response: Response): Promise<void> {
    const { project, id, token } = parseQuery(artifactRoute.query, request.url);
    const grant = tokens.verify(['artifact', project, id], token);
    if (!grant) throw new OffshootError('unauthenticated', 'the link is wrong');
    const { keyId, expiresMs } = grant;
    if (expiresMs <= Date.now() || !(await guard.stillAdmits(keyId))) {
      const denial = new Denial(
        'unauthenticated',
        'the link has expired; artifact.link gives another',
      );
      guard.noteIfDenied({ project, keyId }, 'artifact.download', id, denial);
      throw denial;
    }
    const artifact = await get(project, id);
    const { name, sha256, sizeBytes } = artifact;
    const hungUp = new AbortController();
    response.once('close', () => hungUp.abort());
    const blob = { digest: `sha256:${sha256}`, sizeBytes };
    const pieces = verified(blobs.origin(blob, 0, sizeBytes, hungUp.signal), artifact);
    // Whatever is wrong from the start can still have a status line of its own.
    const first = await pieces.next();
    // The bytes are a guest's, and a browser must not run them as a page of this origin.
    response
      .attachment(name)
      .type('application/octet-stream')
      .set({
        'content-length': `${sizeBytes}`,
        'repr-digest': `sha-256=:${Buffer.from(sha256, 'hex').toString('base64')}:`,
        'x-content-type-options': 'nosniff',
        'content-security-policy': 'sandbox',
        'cache-control': 'private, no-store',
      });
    if (!first.done) response.write(first.value);
    await pipeline(pieces, response);
  }
  app.get(artifactRoute.path, download);

  return {
    'artifact.create': async (request, context) =>
      linked(await create(request, context), context.principal, request.expiresInMs),
    'artifact.link': async ({ id, expiresInMs }, { project, principal }) =>
      linked(await get(project, id), principal, expiresInMs),
  } satisfies Partial<OwnOperations>;
}
