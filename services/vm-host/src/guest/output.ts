import { StringDecoder } from 'node:string_decoder';
import type { Reply } from '@offshoot/guest-client';

/** Two of these, and the rest of a reply, fit one NATS message. */
export const MAX_JSON_BYTES = 450 * 1024;

/** The two streams' bytes, which arrive as one payload. */
export function splitOutput({ stdout, payload }: Reply<'command.read'>) {
  return { stdout: payload.subarray(0, stdout.length), stderr: payload.subarray(stdout.length) };
}

/**
 * The start of a stream as text that fits a reply. JSON takes six bytes for a control character,
 * so the limit is on what is sent. A character is never cut in two.
 */
export function headAsText(head: Buffer, totalBytes: number): { text: string; cut: boolean } {
  for (let bytes = head; ;) {
    const cut = bytes.length < totalBytes;
    const text = cut ? new StringDecoder().write(bytes) : bytes.toString();
    const jsonBytes = Buffer.byteLength(JSON.stringify(text));
    if (jsonBytes <= MAX_JSON_BYTES) return { text, cut };
    bytes = bytes.subarray(0, Math.floor((bytes.length * MAX_JSON_BYTES * 0.95) / jsonBytes));
  }
}

/** One stream of a `command.read` reply. */
export function page(bytes: Buffer, { offset, total }: { offset: number; total: number }) {
  return { data: bytes.toString('base64'), offset, next: offset + bytes.length, totalBytes: total };
}
