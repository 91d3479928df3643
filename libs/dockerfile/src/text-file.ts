import { refusal } from './refusal';

const utf8 = new TextDecoder('utf-8', { fatal: true });

export function decodeText(name: string, bytes: Uint8Array): string {
  try {
    // UTF-16 with no byte order mark is valid UTF-8, full of NULs.
    if (!bytes.includes(0)) return utf8.decode(bytes);
  } catch {
    // The refusal below says what the decoder's error does.
  }
  throw refusal(`${name} is not UTF-8 text; save it as UTF-8`);
}

/** Drops a byte order mark, and takes any system's line ends. */
export const linesOf = (text: string) => text.replace(/^\uFEFF/, '').split(/\r\n|\r|\n/);
