import type { CallToolResult, ImageContent, TextContent } from '@modelcontextprotocol/sdk/types.js';

/** Of each stream, result or piece of a file. A model pays for every byte. */
export const MAX_TEXT_BYTES = 32 * 1024;
/** Of one reply. In base64 it stays under the 5 MB that models take, and a client's 10 MiB line. */
export const MAX_IMAGE_BYTES = 3.5 * 2 ** 20;

const FIRST_PAGE_SIZE = 100;

const IMAGE_SIGNATURES = {
  'image/png': /^\x89PNG\r\n/,
  'image/jpeg': /^\xff\xd8\xff/,
  'image/gif': /^GIF8[79]a/,
  'image/webp': /^RIFF.{4}WEBP/s,
};

export const text = (text: string): TextContent => ({ type: 'text', text });
export const said = (words: string): CallToolResult => ({ content: [text(words)] });
export const json = (value: unknown): CallToolResult => said(JSON.stringify(value));

/** By its first bytes, since a guest may call anything a picture. */
export function imageType(bytes: Buffer): string | undefined {
  const start = bytes.toString('latin1', 0, 12);
  return Object.entries(IMAGE_SIGNATURES).find(([, signature]) => signature.test(start))?.[0];
}

/** The picture, or else why it cannot be shown. */
export function image(bytes: Buffer, roomBytes = MAX_IMAGE_BYTES): ImageContent | TextContent {
  const mimeType = imageType(bytes);
  if (!mimeType) return text('[a damaged image is left out]');
  if (bytes.length <= roomBytes) return { type: 'image', mimeType, data: bytes.toString('base64') };
  return text(
    `[an image of ${bytes.length} bytes is left out: a reply holds ${MAX_IMAGE_BYTES} bytes of images]`,
  );
}

/** Keeps the start and the end of a stream, and says how much lay between. */
export class Excerpt {
  private head = Buffer.alloc(0);
  private tail = Buffer.alloc(0);
  private missingBytes = 0;

  constructor(private readonly maxBytes = MAX_TEXT_BYTES) {}

  add(data: Buffer | string): this {
    const bytes = typeof data === 'string' ? Buffer.from(data) : data;
    const half = this.maxBytes >> 1;
    const room = this.missingBytes > 0 ? 0 : half - this.head.length;
    if (room > 0) this.head = Buffer.concat([this.head, bytes.subarray(0, room)]);
    const rest = Buffer.concat([this.tail, bytes.subarray(room)]);
    this.tail = rest.subarray(-half);
    this.missingBytes += rest.length - this.tail.length;
    return this;
  }

  /** Counts bytes that were lost on the way. */
  skip(bytes: number): void {
    this.missingBytes += this.tail.length + bytes;
    this.tail = Buffer.alloc(0);
  }

  toString(): string {
    if (this.missingBytes === 0) return Buffer.concat([this.head, this.tail]).toString();
    return `${this.head.toString()}\n[${this.missingBytes} bytes left out]\n${this.tail.toString()}`;
  }
}

export const clipped = (words: string, maxBytes?: number) =>
  new Excerpt(maxBytes).add(words).toString();

/** Each excerpt that holds anything, under its name. */
export const sections = (excerpts: Record<string, Excerpt>): TextContent[] =>
  Object.entries(excerpts).flatMap(([name, excerpt]) => {
    const words = excerpt.toString();
    return words ? [text(`${name}:\n${words}`)] : [];
  });

/** One page of a list, as JSON lines. The page is halved until it fits. */
export async function listing(
  ask: (limit: number) => Promise<{ items: object[]; next: string | null }>,
): Promise<CallToolResult> {
  for (let limit = FIRST_PAGE_SIZE; ; limit >>= 1) {
    const { items, next } = await ask(limit);
    const lines = items.map((item) => JSON.stringify(item)).join('\n');
    if (Buffer.byteLength(lines) > MAX_TEXT_BYTES && limit > 1) continue;
    const more =
      next === null ? '' : `\n[there are more: call again with after=${JSON.stringify(next)}]`;
    return said(clipped(lines) + more || 'There are none.');
  }
}
