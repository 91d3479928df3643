import { decodeRequest, parseQuery, parseRequest } from '@offshoot/contracts';
import type { Request, Response, Router } from 'express';
import * as z from 'zod';
import { readBody } from '../../http-door';
import { sendJson } from '../failures';
import { admitted, type Admitted, type E2bParts } from '../parts';
import { E2B_HEADERS } from '../wire';

/** One request to the control plane. */
export interface Asked extends Admitted {
  /** The values in the route's path, decoded. */
  id: string;
  part: string;
  query: <Shape extends z.ZodRawShape>(shape: Shape) => z.output<z.ZodObject<Shape>>;
  body: <Schema extends z.ZodType>(schema: Schema) => Promise<z.output<Schema>>;
  request: Request;
  response: Response;
}

/** `next` is the token of the page after. Nothing means that the route has answered by itself. */
export type Answer = [status: number, body?: unknown, next?: string | null] | void;
export type Handler = (asked: Asked) => Promise<Answer>;

/** A route that takes a token of ours in place of an API key. */
export interface TokenRoute {
  admit(request: Request): Promise<Admitted>;
  handle: Handler;
}

export type Routes = Record<
  `${'GET' | 'POST' | 'PUT' | 'PATCH' | 'DELETE'} /${string}`,
  Handler | TokenRoute
>;

export const wholeNumber = z
  .string()
  .regex(/^\d{1,15}$/, 'must be a whole number')
  .transform(Number);

export const paging = {
  limit: wholeNumber.pipe(z.int().min(1).max(100)).default(100),
  nextToken: z
    .base64url()
    .transform((token) => Buffer.from(token, 'base64url').toString())
    .optional(),
};

/** The Python SDK sends null for some of what it leaves out. */
const withoutNulls = (body: unknown): unknown =>
  JSON.parse(JSON.stringify(body ?? {}, (_name, value: unknown) => value ?? undefined));

export function mount(router: Router, parts: E2bParts, routes: Routes): void {
  async function admitKey(request: Request) {
    const key = request.get(E2B_HEADERS.keyHeader);
    return admitted(parts, await parts.guard.admit(key && `Bearer ${key}`, 'e2b.api'));
  }

  for (const [name, given] of Object.entries(routes)) {
    const [method = '', path = ''] = name.split(' ');
    const route = typeof given === 'function' ? { admit: admitKey, handle: given } : given;
    router[method.toLowerCase() as 'get'](path, async (request, response) => {
      const { id = '', part = '' } = request.params as Record<string, string>;
      const answer = await route.handle({
        ...(await route.admit(request)),
        id,
        part,
        request,
        response,
        query: (shape) => parseQuery(z.strictObject(shape), request.url),
        body: async (schema) =>
          parseRequest(schema, withoutNulls(decodeRequest(await readBody(request, response)))),
      });
      if (!answer) return;
      const [status, body, next] = answer;
      if (next) response.set('x-next-token', Buffer.from(next).toString('base64url'));
      sendJson(response, status, body);
    });
  }
}

/** A field that E2B has, and that is refused by its name. */
export const refused = (why: string) =>
  z.custom<undefined>((value) => value === undefined, `is not supported: ${why}`).optional();
