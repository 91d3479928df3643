import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';

/** What one project has. */
export interface Holdings {
  sandbox: string;
  template: string;
  build: string;
  volume: string;
  secret: string;
}

type Attempt = [status: number, id?: keyof Holdings, body?: (of: Holdings) => object];

const onSandbox = (body = {}): Attempt => [404, 'sandbox', () => body];
const creation: Attempt = [404, undefined, ({ template }) => ({ templateID: `${template}:v1` })];
/** It succeeds, and shows nothing of theirs. */
const OWN: Attempt = [200];
/** No key opens it, and the stranger has no token. */
const BY_TOKEN: Attempt = [401, 'volume'];

/** For each route of the control plane: what another project's key gets for one's things. */
export const ATTEMPTS: Record<string, Attempt> = {
  'POST /sandboxes': creation,
  'POST /v2/sandboxes': creation,
  'GET /v2/sandboxes': OWN,
  'POST /sandboxes/:id/connect': onSandbox(),
  'POST /v2/sandboxes/:id/connect': onSandbox(),
  'GET /sandboxes/:id': onSandbox(),
  'DELETE /sandboxes/:id': onSandbox(),
  'POST /sandboxes/:id/pause': onSandbox(),
  'POST /sandboxes/:id/timeout': onSandbox({ timeout: 0 }),
  'POST /sandboxes/:id/fork': onSandbox(),
  'GET /sandboxes/:id/metrics': onSandbox(),
  'PUT /sandboxes/:id/network': onSandbox(),
  'POST /sandboxes/:id/snapshots': onSandbox(),
  'GET /snapshots': OWN,
  'POST /v3/templates': [202, undefined, () => ({ name: 'own' })],
  'GET /templates/:id/files/:part': [201],
  'PUT /templates/:id/files/:part': [401, 'template'],
  'POST /v2/templates/:id/builds/:part': [404, 'template'],
  'GET /templates/:id/builds/:part/status': [404, 'template'],
  'GET /templates/aliases/:id': [404, 'template'],
  'POST /templates/tags': [404, undefined, (of) => ({ target: `${of.template}:v1`, tags: ['x'] })],
  'DELETE /templates/tags': [404, undefined, (of) => ({ name: of.template, tags: ['v1'] })],
  'GET /templates/:id/tags': [404, 'template'],
  'DELETE /templates/:id': [404, 'template'],
  'POST /volumes': [201, undefined, () => ({ name: 'own' })],
  'GET /volumes': OWN,
  'GET /volumes/:id': [404, 'volume'],
  'DELETE /volumes/:id': [404, 'volume'],
  'GET /volumecontent/:id/file': BY_TOKEN,
  'PUT /volumecontent/:id/file': BY_TOKEN,
  'GET /volumecontent/:id/dir': BY_TOKEN,
  'POST /volumecontent/:id/dir': BY_TOKEN,
  'GET /volumecontent/:id/path': BY_TOKEN,
  'PATCH /volumecontent/:id/path': BY_TOKEN,
  'DELETE /volumecontent/:id/path': BY_TOKEN,
  'POST /secrets': [201, undefined, () => ({ name: 'own', value: 'a long value' })],
  'GET /secrets': OWN,
  'POST /secrets/:id': [404, 'secret', () => ({ value: 'a long value' })],
  'GET /secrets/:id': [404, 'secret'],
  'DELETE /secrets/:id': [404, 'secret'],
};

/** The routes that the gateway's source has. */
export function routesServed(): string[] {
  const dir = join(checkoutRoot(), 'services/gateway/src/e2b/control');
  return readdirSync(dir)
    .filter((name) => !name.endsWith('.test.ts'))
    .flatMap((name) => readFileSync(join(dir, name), 'utf8').match(/(?<=')[A-Z]+ \/[^']*/g) ?? []);
}

export async function attempt(url: string, key: string, route: string, theirs: Holdings) {
  const [method, path = ''] = route.split(' ');
  const [, id, body] = ATTEMPTS[route] ?? [];
  const named = path
    .replace(':id', id ? theirs[id] : 'own')
    .replace(':part', id ? theirs.build : 'own');
  const response = await fetch(url + named, {
    method,
    headers: { 'x-api-key': key, authorization: `Bearer ${key}` },
    body: method === 'GET' ? undefined : JSON.stringify(body?.(theirs) ?? {}),
  });
  return { status: response.status, text: await response.text() };
}
