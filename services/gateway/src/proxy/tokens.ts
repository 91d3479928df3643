import { createHmac, timingSafeEqual } from 'node:crypto';

export interface GuestPort {
  id: string;
  port: number;
}

/** What a token says, besides the port that it is for. */
export interface Grant {
  keyId: string;
  expiresMs: number;
}

const TOKEN = /^1\.([a-z0-9]{1,32})\.(\d{1,15})\.([\w-]{43})$/;

/** Signs tokens for one port each. None is stored, and all end when the root key is replaced. */
export class PortTokens {
  private readonly signingKey: Buffer;

  constructor(rootKey: string) {
    this.signingKey = createHmac('sha256', rootKey).update('port tokens').digest();
  }

  sign(target: GuestPort, grant: Grant): string {
    return `1.${grant.keyId}.${grant.expiresMs}.${this.mac(target, grant)}`;
  }

  /** Undefined unless we signed it, for this port. It may have expired. */
  verify(target: GuestPort, token: string): Grant | undefined {
    const [, keyId, expires, mac] = TOKEN.exec(token) ?? [];
    if (keyId === undefined || mac === undefined) return undefined;
    const grant = { keyId, expiresMs: Number(expires) };
    const isOurs = timingSafeEqual(Buffer.from(mac), Buffer.from(this.mac(target, grant)));
    return isOurs ? grant : undefined;
  }

  private mac({ id, port }: GuestPort, { keyId, expiresMs }: Grant): string {
    const signed = JSON.stringify([1, id, port, keyId, expiresMs]);
    return createHmac('sha256', this.signingKey).update(signed).digest('base64url');
  }
}
