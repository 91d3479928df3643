import { createHmac, timingSafeEqual } from 'node:crypto';
import type { Principal } from './principal';

/** What a token opens, such as `['port', id, port]`. */
export type Subject = (string | number)[];

/** What else it says. */
export interface Grant {
  keyId: string;
  expiresMs: number;
}

const TOKEN = /^1\.([a-z0-9]{1,32})\.(\d{1,15})\.([\w-]{43})$/;

const LATEST_MS = 10 ** 14;

/** A token ends with its key, if not before. One for `Infinity` is the same each time. */
export function grantOf({ keyId, expiresAt }: Principal, expiresInMs: number): Grant {
  const keyEndsMs = expiresAt === null ? LATEST_MS : Date.parse(expiresAt);
  return { keyId, expiresMs: Math.min(Date.now() + expiresInMs, keyEndsMs) };
}

/** Signs tokens for one thing each. None is stored, and all end when the root key is replaced. */
export class Tokens {
  private readonly signingKey: Buffer;

  constructor(rootKey: string) {
    this.signingKey = createHmac('sha256', rootKey).update('tokens').digest();
  }

  sign(subject: Subject, grant: Grant): string {
    return `1.${grant.keyId}.${grant.expiresMs}.${this.mac(subject, grant)}`;
  }

  /** Undefined unless we signed it, for this subject. It may have expired. */
  verify(subject: Subject, token: string): Grant | undefined {
    const [, keyId, expires, mac] = TOKEN.exec(token) ?? [];
    if (keyId === undefined || mac === undefined) return undefined;
    const grant = { keyId, expiresMs: Number(expires) };
    const isOurs = timingSafeEqual(Buffer.from(mac), Buffer.from(this.mac(subject, grant)));
    return isOurs ? grant : undefined;
  }

  private mac(subject: Subject, { keyId, expiresMs }: Grant): string {
    const signed = JSON.stringify([1, subject, keyId, expiresMs]);
    return createHmac('sha256', this.signingKey).update(signed).digest('base64url');
  }
}
