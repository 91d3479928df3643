import { createReadStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import {
  parseQuery,
  parseRequest,
  PROJECT_HEADER,
  streamRoutes,
  token,
  uploadReadRoute,
} from '@offshoot/contracts';
import { requireClusterToken } from '@offshoot/service';
import type { Express } from 'express';
import { MAX_SILENCE_MS, type Uploads } from './uploads';

/** Serves the streamed uploads that the gateway relays, and gives it those that a grade needs. */
export function serveUploads(app: Express, uploads: Uploads, clusterToken: string): void {
  const { path, query } = streamRoutes.uploadByDigest;
  app.put(path, requireClusterToken(clusterToken), async (request, response) => {
    const project = parseRequest(token, request.get(PROJECT_HEADER));
    const { digest } = parseQuery(query, request.url);
    const announcedBytes = Number(request.get('content-length') ?? 0);
    request.setTimeout(MAX_SILENCE_MS, () => request.destroy());
    // A refusal must leave the connection whole, or the sender would never learn the reason.
    const body = request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>;
    try {
      const result = await uploads.receive(project, digest, body, announcedBytes);
      // A stopping service may have told the caller to retry by now.
      if (!response.headersSent) response.json({ ok: true, result });
    } finally {
      request.resume();
    }
  });

  app.get(uploadReadRoute.path, requireClusterToken(clusterToken), async (request, response) => {
    const project = parseRequest(token, request.get(PROJECT_HEADER));
    const { digest } = parseQuery(uploadReadRoute.query, request.url);
    await uploads.use(project, digest, (file) => pipeline(createReadStream(file), response));
  });
}
