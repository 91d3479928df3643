import { OffshootError } from '@offshoot/contracts';

const SHOWN_BYTES = 200;

export function malformed(problem: string): OffshootError {
  return new OffshootError('invalid_image', `the tar archive ${problem}`);
}

export function oversized(problem: string): OffshootError {
  return new OffshootError('too_large', `the tar archive ${problem}`);
}

/** A name as a message may show it: quoted, shortened, and with no control characters. */
export function quoteName(name: Buffer): string {
  const text = name.toString('utf8', 0, SHOWN_BYTES) + (name.length > SHOWN_BYTES ? '…' : '');
  return JSON.stringify(text).replace(/[\u007f-\u009f]/g, '\ufffd');
}
