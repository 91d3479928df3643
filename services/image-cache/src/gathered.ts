/** Joins a socket's small pieces, since each write to a file waits for a thread. */
export async function* gathered(
  body: AsyncIterable<Uint8Array> | Uint8Array[],
  leastBytes = 2 ** 20,
): AsyncGenerator<Buffer> {
  let pieces: Uint8Array[] = [];
  let bytes = 0;
  for await (const piece of body) {
    pieces.push(piece);
    if ((bytes += piece.length) < leastBytes) continue;
    yield Buffer.concat(pieces);
    [pieces, bytes] = [[], 0];
  }
  if (bytes > 0) yield Buffer.concat(pieces);
}
