import { hasCode } from '@offshoot/contracts';
import { UnusableError } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import { DirectoryStore } from './directory-store';
import type { ObjectStore } from './object-store';
import { Bucket, PATIENCE, type Patience } from './s3/bucket';
import { S3Store } from './s3/s3-store';
import { parseStoreUrl, STORE_URL_FORMS, type StoreSettings } from './settings';

/** Opens the store that settings name, or a folder by its `file:` URL. It sends no request. */
export function openObjectStore(
  given: StoreSettings | string,
  patience: Partial<Patience> = {},
): ObjectStore {
  const settings = typeof given === 'string' ? { OFFSHOOT_STORE_URL: given } : given;
  const place = parseStoreUrl(settings.OFFSHOOT_STORE_URL);
  if (!place) throw new UnusableError(`OFFSHOOT_STORE_URL ${STORE_URL_FORMS}`);
  if ('folder' in place) return new DirectoryStore(place.folder);
  const scale = settings.OFFSHOOT_TIMEOUT_SCALE ?? 1;
  return new S3Store(
    new Bucket({
      name: place.bucket,
      endpoint: settings.OFFSHOOT_S3_ENDPOINT,
      region: settings.AWS_REGION ?? 'us-east-1',
      credentials: credentialsOf(settings),
      ...PATIENCE,
      connectMs: PATIENCE.connectMs * scale,
      silenceMs: PATIENCE.silenceMs * scale,
      ...patience,
    }),
    place.prefix,
  );
}

/**
 * For a service's start. A wrong bucket or key ends it, with the reason. A store that is only away
 * is logged, since a service must be able to start during an outage.
 */
export async function checkObjectStore(store: ObjectStore, log: Pick<Logger, 'warn'>) {
  try {
    await store.check();
  } catch (err) {
    if (!hasCode(err, 'unavailable', 'permission_denied')) throw err;
    if (!err.retryable) throw new UnusableError(err.message);
    log.warn({ err }, `${err.message}; starting without it`);
  }
}

/** With none, AWS's own ways apply: a profile, or the role of the pod or the machine. */
function credentialsOf(settings: StoreSettings) {
  const { AWS_ACCESS_KEY_ID: accessKeyId, AWS_SECRET_ACCESS_KEY: secretAccessKey } = settings;
  if (accessKeyId && secretAccessKey) {
    return { accessKeyId, secretAccessKey, sessionToken: settings.AWS_SESSION_TOKEN };
  }
  if (!accessKeyId && !secretAccessKey && !settings.OFFSHOOT_S3_ENDPOINT) return undefined;
  const missing = accessKeyId ? 'AWS_SECRET_ACCESS_KEY' : 'AWS_ACCESS_KEY_ID';
  throw new UnusableError(`${missing} is not set, and ${settings.OFFSHOOT_STORE_URL} needs it`);
}
