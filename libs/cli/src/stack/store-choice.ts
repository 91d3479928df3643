import { pathToFileURL } from 'node:url';
import type { Environment } from '@offshoot/assets';
import * as z from 'zod';
import type { Home } from './home';

/** An object store outside the home. Its keys are never written down. */
export const storeChoice = z.object({ url: z.string(), endpoint: z.string().optional() });
export type StoreChoice = z.infer<typeof storeChoice>;

function plainUrl(env: Environment, name: string, form: RegExp, forms: string) {
  const value = env[name]?.trim();
  if (!value) return undefined;
  const url = form.test(value) && URL.canParse(value) ? new URL(value) : undefined;
  if (!url) throw new Error(`${name} must be ${forms}`);
  if (url.username || url.password) {
    throw new Error(`${name} must hold no keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY`);
  }
  return url.href.replace(/(?<=[^/])\/+$/, '');
}

/** What the user's environment says of the store. */
export function wantedStore(env: Environment): Partial<StoreChoice> {
  const forms = 'file:///FOLDER or s3://BUCKET[/PREFIX]';
  return {
    url: plainUrl(env, 'OFFSHOOT_STORE_URL', /^(file:\/\/\/|s3:\/\/)[^/]/, forms),
    endpoint: plainUrl(env, 'OFFSHOOT_S3_ENDPOINT', /^https?:\/\//, 'an http: or https: URL'),
  };
}

export const ownStoreUrl = (home: Home) => pathToFileURL(home.path('store')).href;

/**
 * The store of the next run; undefined for the home's own folder. The records in a home name
 * objects in its store, so another store is refused once it has had one.
 */
export function chooseStore(
  home: Home,
  earlier: { store?: StoreChoice } | null,
  wanted: Partial<StoreChoice> = {},
): StoreChoice | undefined {
  const before = earlier && (earlier.store ?? { url: ownStoreUrl(home) });
  const url = wanted.url ?? before?.url ?? ownStoreUrl(home);
  const endpoint = url.startsWith('s3:') ? (wanted.endpoint ?? before?.endpoint) : undefined;
  if (before && (url !== before.url || endpoint !== before.endpoint)) {
    const name = url === before.url ? 'OFFSHOOT_S3_ENDPOINT' : 'OFFSHOOT_STORE_URL';
    const place = before.endpoint ? `${before.url} at ${before.endpoint}` : before.url;
    throw new Error(
      `this stack keeps its objects in ${place}: unset ${name}, or use another OFFSHOOT_HOME. ` +
        `If the objects have moved, change "store" in ${home.settingsFile}`,
    );
  }
  return url === ownStoreUrl(home) ? undefined : { url, ...(endpoint && { endpoint }) };
}
