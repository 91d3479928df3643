import { api, OffshootError, type FileEntry } from '@offshoot/contracts';
import * as z from 'zod';
import {
  image,
  imageType,
  json,
  listing,
  MAX_IMAGE_BYTES,
  MAX_TEXT_BYTES,
  said,
  text,
} from './content';
import { sandboxTool } from './tool';

const read = api['file.read'].request.shape;
const list = api['file.list'].request.shape;
const { encoding } = api['file.write'].request.shape;
const path = read.path.describe("A relative path starts at the user's home");
const user = read.user.describe("Owns what is made. The default is the template's.");

const summary = ({ path, type, sizeBytes, symlinkTarget }: FileEntry) => ({
  path,
  type,
  ...(type === 'file' && { sizeBytes }),
  ...(symlinkTarget !== null && { symlinkTarget }),
});

/** Undefined unless it is UTF-8. A character that the piece's end cuts in two is left for the next. */
function textIn(piece: Buffer, isLast: boolean): string | undefined {
  try {
    const words = new TextDecoder('utf-8', { fatal: true, ignoreBOM: true }).decode(piece, {
      stream: !isLast,
    });
    return words.includes('\0') ? undefined : words;
  } catch {
    return undefined;
  }
}

export const fileTools = {
  read_file: sandboxTool({
    description:
      'Read a file in a sandbox. Text comes 32 KiB at a time. A PNG, JPEG, GIF or WebP file comes as an image.',
    effect: 'reads',
    input: {
      path,
      offset: read.offset.describe('In bytes'),
      encoding: encoding.describe('"base64" gives the bytes of any file'),
    },
    async run(sandbox, { path, offset, encoding }, signal) {
      const page = await sandbox.file.read({ path, offset, maxBytes: MAX_TEXT_BYTES, signal });
      const piece = Buffer.from(page.data, 'base64');
      const words = encoding === 'base64' ? page.data : textIn(piece, page.eof);
      if (words === undefined) {
        if (offset === 0 && imageType(piece)) {
          return {
            content: [image(await sandbox.readFile(path, { maxBytes: MAX_IMAGE_BYTES, signal }))],
          };
        }
        throw new OffshootError(
          'invalid_request',
          `${path} is not UTF-8 text at offset ${offset}: give the encoding "base64"`,
        );
      }
      if (page.eof) return said(words || '[there is nothing at this offset]');
      const next = offset + Buffer.byteLength(words, encoding);
      return {
        content: [
          text(words),
          text(`[it has ${page.sizeBytes} bytes: call again with offset=${next}]`),
        ],
      };
    },
  }),
  write_file: sandboxTool({
    description: 'Make or replace a file in a sandbox, and any folders that it needs.',
    effect: 'changes',
    input: { path, content: z.string(), encoding, user },
    async run(sandbox, { path, content, encoding, user }, signal) {
      if (encoding === 'base64' && !z.base64().safeParse(content).success) {
        throw new OffshootError('invalid_request', 'content: is not valid base64');
      }
      return json(
        summary(await sandbox.writeFile(path, Buffer.from(content, encoding), { user, signal })),
      );
    },
  }),
  list_files: sandboxTool({
    description: 'List a folder in a sandbox.',
    effect: 'reads',
    input: { path: path.default('~'), depth: list.depth, after: list.after },
    run: (sandbox, input, signal) =>
      listing(async (limit) => {
        const { entries, next } = await sandbox.file.list({ ...input, limit, signal });
        return { items: entries.map(summary), next };
      }),
  }),
  move_file: sandboxTool({
    description: 'Move or rename a file or a folder in a sandbox.',
    effect: 'changes',
    input: { from: path, to: path },
    run: async (sandbox, input, signal) =>
      json(summary(await sandbox.file.move({ ...input, signal }))),
  }),
  remove_file: sandboxTool({
    description: 'Remove a file or a folder in a sandbox.',
    effect: 'changes',
    input: { path, recursive: api['file.remove'].request.shape.recursive },
    async run(sandbox, input, signal) {
      await sandbox.file.remove({ ...input, signal });
      return said('It is removed.');
    },
  }),
};
