import { buffer } from 'node:stream/consumers';
import { parseRequest } from '@offshoot/contracts';
import * as z from 'zod';
import type { Client, StreamOptions } from '../types';
import {
  codeContext,
  codeEvents,
  garbled,
  type CodeContext,
  type CodeEvent,
  type Execution,
} from './protocol';
import { askInterpreter, type Errand } from './request';

const MAX_EXECUTION_BYTES = 64 * 2 ** 20;
const MAX_REPLY_BYTES = 2 ** 20;

type Tunnels = Pick<Client, 'tunnel'>;
type ContextRef = string | Pick<CodeContext, 'id'>;

/** An abort interrupts the code, so `AbortSignal.timeout` is its time limit. */
export interface CodeOptions extends StreamOptions {
  /** Runs it in this language's default context. The default is Python. */
  language?: string;
  /** Runs it in this context. */
  context?: ContextRef;
  /** For this run alone. */
  env?: Record<string, string>;
}

const contextId = z.string().min(1);
const contextRef = z.union([contextId, z.object({ id: contextId }).transform(({ id }) => id)]);
const run = z
  .strictObject({
    code: z.string(),
    language: z.string().optional(),
    context: contextRef.optional(),
    env: z.record(z.string(), z.string()).optional(),
  })
  .refine(
    (r) => r.language === undefined || r.context === undefined,
    'give "language" or "context", not both',
  );
const newContext = z.strictObject({ language: z.string().optional(), cwd: z.string().optional() });

export async function* streamCode(
  client: Tunnels,
  id: string,
  code: string,
  { signal, traceparent, ...fields }: CodeOptions = {},
  maxBytes = Infinity,
): AsyncGenerator<CodeEvent, void> {
  const { language, context, env } = parseRequest(run, { ...fields, code });
  const body = { code, language, context_id: context, env_vars: env };
  const errand: Errand = { method: 'POST', path: '/execute', body, maxBytes };
  yield* codeEvents(askInterpreter(client, id, errand, { signal, traceparent }));
}

export async function runCode(
  client: Tunnels,
  id: string,
  code: string,
  options?: CodeOptions,
): Promise<Execution> {
  const execution: Execution = {
    stdout: '',
    stderr: '',
    results: [],
    text: undefined,
    error: null,
  };
  for await (const event of streamCode(client, id, code, options, MAX_EXECUTION_BYTES)) {
    if (event.type === 'error') execution.error = event.error;
    else if (event.type === 'result') execution.results.push(event.result);
    else execution[event.type] += event.text;
  }
  return { ...execution, text: execution.results.find(({ isMain }) => isMain)?.text };
}

function decode<Schema extends z.ZodType>(schema: Schema, bytes: Buffer): z.output<Schema> {
  try {
    return schema.parse(JSON.parse(bytes.toString()));
  } catch (cause) {
    throw garbled(cause);
  }
}

const pathOf = (context: ContextRef) =>
  `/contexts/${encodeURIComponent(parseRequest(contextRef, context))}`;

export class Contexts {
  readonly #ask: (errand: Omit<Errand, 'maxBytes'>, options?: StreamOptions) => Promise<Buffer>;

  constructor(client: Tunnels, id: string) {
    this.#ask = (errand, options = {}) =>
      buffer(askInterpreter(client, id, { ...errand, maxBytes: MAX_REPLY_BYTES }, options));
  }

  async create({
    signal,
    traceparent,
    ...fields
  }: z.input<typeof newContext> & StreamOptions = {}): Promise<CodeContext> {
    const body = parseRequest(newContext, fields);
    return decode(
      codeContext,
      await this.#ask({ method: 'POST', path: '/contexts', body }, { signal, traceparent }),
    );
  }

  async list(options?: StreamOptions): Promise<CodeContext[]> {
    return decode(
      z.array(codeContext),
      await this.#ask({ method: 'GET', path: '/contexts' }, options),
    );
  }

  /** Forgets its variables. */
  async restart(context: ContextRef, options?: StreamOptions): Promise<void> {
    await this.#ask({ method: 'POST', path: `${pathOf(context)}/restart` }, options);
  }

  async delete(context: ContextRef, options?: StreamOptions): Promise<void> {
    await this.#ask({ method: 'DELETE', path: pathOf(context) }, options);
  }
}
