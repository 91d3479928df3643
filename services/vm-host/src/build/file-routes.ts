import { pipeline } from 'node:stream/promises';
import { buildFilesRoute, parseQuery } from '@offshoot/contracts';
import { requireClusterToken } from '@offshoot/service';
import type { Express } from 'express';
import { Tool } from '../guest/tool';
import type { BuildGuests } from './build-guests';

/** Moves tars in and out of build guests. A transfer ends when its builder closes the guest. */
export function serveBuildFiles(app: Express, clusterToken: string, guests: BuildGuests): void {
  const guard = requireClusterToken(clusterToken);

  app.put(buildFilesRoute.path, guard, async (request, response) => {
    const { guestId, path, owner, mode } = parseQuery(buildFilesRoute.query, request.url);
    const options = [...(owner ? ['--owner', owner] : []), ...(mode ? ['--mode', mode] : [])];
    try {
      await guests.use(guestId, async ({ guest }) => {
        const tool = await Tool.start(guest, ['unpack', path, ...options]);
        await tool.feed(request.iterator({ destroyOnReturn: false }));
        await tool.succeeded();
      });
      response.json({ ok: true, result: {} });
    } finally {
      // Closing with bytes unread would reset the connection, and lose the reason for a refusal.
      request.resume();
    }
  });

  app.get(buildFilesRoute.path, guard, async (request, response) => {
    const { guestId, path } = parseQuery(buildFilesRoute.query, request.url);
    await guests.use(guestId, async ({ guest }) => {
      const output = (await Tool.start(guest, ['pack', path, '--as', 'file'])).output();
      // A refusal comes before any output, so it can still have a status line of its own.
      const first = await output.next();
      response.writeHead(200, { 'content-type': 'application/x-tar' });
      if (!first.done) response.write(first.value);
      await pipeline(output, response);
    });
  });
}
