import { createCipheriv, createDecipheriv, hkdfSync, randomBytes } from 'node:crypto';

const CIPHER = 'aes-256-gcm';
const NONCE_BYTES = 12;
const TAG_BYTES = 16;

/** Encrypts credentials for storage. A stored format: nonce, tag and text, in base64. */
export class Sealing {
  private readonly key: Buffer;

  /** Each `purpose` has a key of its own, so it is part of the format. */
  constructor(secret: string, purpose: string) {
    this.key = Buffer.from(hkdfSync('sha256', secret, '', purpose, 32));
  }

  /** Opens only with the same `context`, so that an altered record cannot send it elsewhere. */
  seal(text: string, context: string): string {
    const nonce = randomBytes(NONCE_BYTES);
    const cipher = createCipheriv(CIPHER, this.key, nonce).setAAD(Buffer.from(context));
    const sealed = Buffer.concat([cipher.update(text), cipher.final()]);
    return Buffer.concat([nonce, cipher.getAuthTag(), sealed]).toString('base64');
  }

  open(sealed: string, context: string): string | undefined {
    const bytes = Buffer.from(sealed, 'base64');
    try {
      const cipher = createDecipheriv(CIPHER, this.key, bytes.subarray(0, NONCE_BYTES), {
        authTagLength: TAG_BYTES,
      });
      cipher
        .setAAD(Buffer.from(context))
        .setAuthTag(bytes.subarray(NONCE_BYTES, NONCE_BYTES + TAG_BYTES));
      return Buffer.concat([
        cipher.update(bytes.subarray(NONCE_BYTES + TAG_BYTES)),
        cipher.final(),
      ]).toString();
    } catch {
      // Sealed under another secret, or altered.
      return undefined;
    }
  }
}
