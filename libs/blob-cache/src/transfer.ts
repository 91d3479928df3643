import { setImmediate as nextTurn } from 'node:timers/promises';
import { OffshootError } from '@offshoot/contracts';

/**
 * Node would take 2 MiB from a busy socket in one turn of its event loop, and each step of an answer
 * to blockd, or of a file's write, waits for a turn.
 */
const TURN_BYTES = 256 * 1024;

/** Where a piece lies in the blob that is read. */
export interface Place {
  offset: number;
  length: number;
}

/** The answer was too long, so even its first bytes may be the wrong ones. */
export class OverlongError extends OffshootError {}

/**
 * Cuts an origin's answer into `places`, which are in order, and skips the gaps between them. Each
 * is delivered once it is whole, but the last only when the answer has ended where it should.
 */
export async function cutAnswer<P extends Place>(
  digest: string,
  answer: AsyncIterable<Uint8Array>,
  places: P[],
  onBytes: (count: number) => void,
  deliver: (place: P, bytes: Buffer) => void,
): Promise<void> {
  const [first, last] = [places[0], places.at(-1)];
  if (!first || !last) return;
  const end = last.offset + last.length;
  const asked = `${end - first.offset} bytes at ${first.offset} of ${digest}`;
  let [position, index, place] = [first.offset, 0, first];
  let bytes: Buffer | undefined;

  for await (const piece of answer) {
    onBytes(piece.length);
    const pieceEnd = position + piece.length;
    if (pieceEnd > end) throw new OverlongError('corrupt', `the origin sent more than ${asked}`);
    while (place.offset < pieceEnd) {
      const from = Math.max(position, place.offset);
      const placeEnd = place.offset + place.length;
      const to = Math.min(pieceEnd, placeEnd);
      const part = Buffer.from(piece.buffer, piece.byteOffset + from - position, to - from);
      if (part.length === place.length) bytes = part;
      else (bytes ??= Buffer.allocUnsafeSlow(place.length)).set(part, from - place.offset);
      const next = places[index + 1];
      if (to < placeEnd || !next) break;
      deliver(place, bytes);
      [index, place, bytes] = [index + 1, next, undefined];
    }
    const turns = Math.floor(pieceEnd / TURN_BYTES) > Math.floor(position / TURN_BYTES);
    position = pieceEnd;
    if (turns && position < end) await nextTurn();
  }
  if (position < end || !bytes) {
    throw new OffshootError(
      'corrupt',
      `the origin sent only ${position - first.offset} of ${asked}`,
    );
  }
  deliver(last, bytes);
}
