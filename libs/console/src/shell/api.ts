import type { OperationName, Reply, RequestOf, ResultOf } from '@offshoot/contracts';
import { currentKey, setKey } from './key';

export class ApiError extends Error {
  constructor(
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

export const messageOf = (error: unknown) =>
  error instanceof Error ? error.message : String(error);

/** Paths are relative, so that a proxy may put the gateway under a prefix. A refusal throws. */
export async function send(path: string, init: RequestInit, key = currentKey()): Promise<Response> {
  const headers = { authorization: `Bearer ${key}` };
  const response = await fetch(path, { ...init, headers }).catch((error: unknown) => {
    if (init.signal?.aborted) throw error;
    throw new ApiError('unavailable', 'the gateway cannot be reached');
  });
  if (response.ok) return response;
  const reply = (await response.json().catch(() => undefined)) as Reply | undefined;
  if (response.status === 401 && key === currentKey()) setKey(null);
  if (reply?.ok === false) throw new ApiError(reply.error.code, reply.error.message);
  throw new ApiError('unavailable', `the gateway answered ${response.status}`);
}

export async function call<Name extends OperationName>(
  name: Name,
  request: RequestOf<Name>,
  signal?: AbortSignal,
  key?: string,
): Promise<ResultOf<Name>> {
  const init = { method: 'POST', body: JSON.stringify(request), signal };
  const response = await send(`../v1/${name.replace('.', '/')}`, init, key);
  return ((await response.json()) as { result: ResultOf<Name> }).result;
}

export async function* pagesOf<Page extends { next: string | null }>(
  ask: (after: string | undefined) => Promise<Page>,
): AsyncGenerator<Page> {
  for (let after: string | null | undefined; after !== null;) {
    const page = await ask(after);
    yield page;
    after = page.next;
  }
}

export async function allPages<Page extends { next: string | null }>(
  ask: (after: string | undefined) => Promise<Page>,
): Promise<Page[]> {
  const pages: Page[] = [];
  for await (const page of pagesOf(ask)) pages.push(page);
  return pages;
}

export const bytesOf = (base64: string) => Uint8Array.from(atob(base64), (it) => it.charCodeAt(0));
