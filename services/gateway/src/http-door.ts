import { OffshootError, MAX_REQUEST_BYTES, requestTooLarge } from '@offshoot/contracts';
import express, { type Express, type Request, type Response } from 'express';
import type { Dispatcher } from './dispatcher';

/** Of any content type, since `curl -d` sends JSON as a form. */
export function readBody(
  request: Request,
  response: Response,
  limit = MAX_REQUEST_BYTES,
): Promise<Uint8Array> {
  const readRaw = express.raw({ type: () => true, limit });
  return new Promise((resolve, reject) => {
    readRaw(request, response, (error?: { type?: string; message: string }) => {
      if (!error) resolve((request.body as Buffer | undefined) ?? new Uint8Array());
      else if (error.type === 'entity.too.large') reject(requestTooLarge(limit));
      else
        reject(new OffshootError('invalid_request', `the body cannot be read: ${error.message}`));
    });
  });
}

/** Serves the public API over HTTP: `offshoot.v1.a.b` is `POST /v1/a/b`. */
export function openHttpDoor(app: Express, dispatcher: Dispatcher): void {
  app.post('/v1/:resource/:verb', async (request, response) => {
    if (request.url.includes('?')) {
      throw new OffshootError('invalid_request', 'fields go in the JSON body, not in the query');
    }
    const result = await dispatcher.handle({
      name: `${request.params.resource}.${request.params.verb}`,
      header: (name) => request.get(name),
      body: () => readBody(request, response),
    });
    // A stopping gateway may have told the caller to retry by now.
    if (!response.headersSent) response.json({ ok: true, result });
  });
}
