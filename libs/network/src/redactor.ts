import { Transform } from 'node:stream';

/** A stream that pauses on what merely looks like a secret's start must not stall. */
const HOLD_MS = 200;
const STAR = 0x2a;

/** Overwrites each secret with as many asterisks, in place. */
function mask(bytes: Buffer, secrets: Buffer[]): Buffer {
  for (const secret of secrets) {
    for (let at = bytes.indexOf(secret); at >= 0; at = bytes.indexOf(secret, at + secret.length)) {
      bytes.fill(STAR, at, at + secret.length);
    }
  }
  return bytes;
}

/** Where the longest end of `bytes` begins that a secret starts with. */
function suspectFrom(bytes: Buffer, secrets: Buffer[]): number {
  const longest = Math.max(...secrets.map(({ length }) => length));
  for (let at = Math.max(0, bytes.length - longest + 1); at < bytes.length; at++) {
    const startsWithIt = (secret: Buffer) =>
      secret[0] === bytes[at] && secret.subarray(0, bytes.length - at).equals(bytes.subarray(at));
    if (secrets.some(startsWithIt)) return at;
  }
  return bytes.length;
}

/** Keeps a server that echoes a secret, as error pages do, from handing it to the guest. */
export class Redactor {
  private readonly secrets: Buffer[];

  constructor(secrets: string[]) {
    this.secrets = secrets.map((secret) => Buffer.from(secret)).sort((a, b) => b.length - a.length);
  }

  text(value: string): string {
    return mask(Buffer.from(value, 'latin1'), this.secrets).toString('latin1');
  }

  stream(): Transform {
    const { secrets } = this;
    let held: Buffer = Buffer.alloc(0);
    /** How much of `held` has gone out. It is kept, so that the rest of a secret is still caught. */
    let sent = 0;
    let timer: NodeJS.Timeout | undefined;
    const release = (upTo: number) => {
      if (upTo > sent) stream.push(Buffer.from(held.subarray(sent, upTo)));
      sent = Math.max(sent, upTo);
    };
    const stream = new Transform({
      transform(bytes: Buffer, _encoding, done) {
        clearTimeout(timer);
        held = mask(Buffer.concat([held, bytes]), secrets);
        const from = suspectFrom(held, secrets);
        release(from);
        [held, sent] = [held.subarray(from), sent - from];
        // While its reader is behind, the rest may be waiting on our own side.
        const expire = () => (stream.readableLength > 0 ? timer?.refresh() : release(held.length));
        if (held.length > 0) timer = setTimeout(expire, HOLD_MS);
        done();
      },
      flush(done) {
        clearTimeout(timer);
        release(held.length);
        done();
      },
    });
    return stream.once('close', () => clearTimeout(timer));
  }
}
