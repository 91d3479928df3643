import { isUtf8 } from 'node:buffer';
import { createHash } from 'node:crypto';
import { deflateSync } from 'node:zlib';
import { structuredPatch } from 'diff';

/** Past this many changed lines, a file is replaced whole. The search takes their square in time. */
const MAX_EDITS = 1000;
const BASE85 =
  '0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~';
const LINE_BYTES = 52;
const NO_NEWLINE = '\\ No newline at end of file';
const NOTHING = Buffer.alloc(0);

/** A file as git sees it. A link's bytes are its target. */
export interface Blob {
  mode: '100644' | '100755' | '120000';
  bytes: Buffer;
}

const idOf = (blob?: Blob) =>
  blob
    ? createHash('sha1').update(`blob ${blob.bytes.length}\0`).update(blob.bytes).digest('hex')
    : '0'.repeat(40);

/** `name` is bytes, one to a character. */
function quoted(name: string): string {
  if (/^[!#-[\]-~]+$/.test(name)) return name;
  const octal = (byte: string) => `\\${byte.charCodeAt(0).toString(8).padStart(3, '0')}`;
  return `"${name.replace(/[^ !#-[\]-~]/g, octal)}"`;
}

function binaryLines(bytes: Buffer): string[] {
  const packed = deflateSync(bytes);
  const lines = ['GIT binary patch', `literal ${bytes.length}`];
  for (let at = 0; at < packed.length; at += LINE_BYTES) {
    const part = packed.subarray(at, at + LINE_BYTES);
    const padded = Buffer.concat([part], 4 * Math.ceil(part.length / 4));
    // The letters count from 1, in the order in which base 85 has them.
    let line = BASE85.charAt(9 + part.length);
    for (let word = 0; word < padded.length; word += 4) {
      const value = padded.readUInt32BE(word);
      for (let power = 4; power >= 0; power--) line += BASE85.charAt((value / 85 ** power) % 85);
    }
    lines.push(line);
  }
  return [...lines, ''];
}

function hunksOf(before: string, after: string) {
  const options = { context: 3, maxEditLength: MAX_EDITS };
  const found = structuredPatch('', '', before, after, undefined, undefined, options);
  if (found) return found.hunks;
  const side = (sign: string, text: string) => {
    const lines = (text.match(/[^\n]*\n|[^\n]+/g) ?? []).map(
      (line) => sign + line.replace(/\n$/, ''),
    );
    return {
      count: lines.length,
      lines: /[^\n]/.test(text.slice(-1)) ? [...lines, NO_NEWLINE] : lines,
    };
  };
  const [old, now] = [side('-', before), side('+', after)];
  const lines = [...old.lines, ...now.lines];
  return [{ oldStart: 1, oldLines: old.count, newStart: 1, newLines: now.count, lines }];
}

function bodyOf(names: [string, string], before: Buffer, after: Buffer): string[] {
  if (before.equals(after)) return [];
  if ([before, after].some((bytes) => bytes.includes(0) || !isUtf8(bytes)))
    return binaryLines(after);
  const range = (start: number, lines: number) => `${lines === 0 ? start - 1 : start},${lines}`;
  const hunks = hunksOf(before.toString(), after.toString()).flatMap((hunk) => [
    `@@ -${range(hunk.oldStart, hunk.oldLines)} +${range(hunk.newStart, hunk.newLines)} @@`,
    hunk.lines.join('\n'),
  ]);
  return [`--- ${names[0]}`, `+++ ${names[1]}`, ...hunks];
}

/** One file's part of a patch, as `git diff --binary` would have it. `path` is bytes, one to a character. */
export function patchOf(path: string, before?: Blob, after?: Blob): string {
  if (before && after && (before.mode === '120000') !== (after.mode === '120000')) {
    return patchOf(path, before) + patchOf(path, undefined, after);
  }
  if (before?.mode === after?.mode && idOf(before) === idOf(after)) return '';
  const [a, b] = [quoted(`a/${path}`), quoted(`b/${path}`)];
  const lines = [`diff --git ${a} ${b}`];
  if (!before) lines.push(`new file mode ${after?.mode}`);
  else if (!after) lines.push(`deleted file mode ${before.mode}`);
  else if (before.mode !== after.mode)
    lines.push(`old mode ${before.mode}`, `new mode ${after.mode}`);
  const sameMode = before?.mode === after?.mode ? ` ${after?.mode}` : '';
  if (idOf(before) !== idOf(after)) lines.push(`index ${idOf(before)}..${idOf(after)}${sameMode}`);
  const names: [string, string] = [before ? a : '/dev/null', after ? b : '/dev/null'];
  const body = bodyOf(names, before?.bytes ?? NOTHING, after?.bytes ?? NOTHING);
  return `${lines.concat(body).join('\n')}\n`;
}
