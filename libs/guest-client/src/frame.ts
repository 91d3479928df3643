// Neither byte occurs in UTF-8, so text is never escaped.
const DELIMITER = 0xc0;
const ESCAPE = 0xc1;
/** An escaped byte is sent as ESCAPE, then the byte with this bit flipped. */
const FLIP = 0x20;
const PREFIX_BYTES = 8;

export const MAX_HEADER_BYTES = 1024 * 1024;
export const MAX_PAYLOAD_BYTES = 1024 * 1024;
const MAX_FRAME_BYTES = PREFIX_BYTES + MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES;
const INITIAL_BUFFER_BYTES = 4096;

export interface Frame {
  header: Buffer;
  payload: Buffer;
}

/** Calls `visit` with the position of each delimiter and escape byte, in order. */
function forEachSpecial(bytes: Buffer, visit: (position: number) => void): void {
  let delimiter = bytes.indexOf(DELIMITER);
  let escape = bytes.indexOf(ESCAPE);
  while (delimiter >= 0 || escape >= 0) {
    if (escape < 0 || (delimiter >= 0 && delimiter < escape)) {
      visit(delimiter);
      delimiter = bytes.indexOf(DELIMITER, delimiter + 1);
    } else {
      visit(escape);
      escape = bytes.indexOf(ESCAPE, escape + 1);
    }
  }
}

/** One frame as sent. The leading delimiter ends whatever fragment came before it. */
export function encodeFrame(header: Buffer, payload: Buffer): Buffer {
  const prefix = Buffer.allocUnsafe(PREFIX_BYTES);
  prefix.writeUInt32LE(header.length, 0);
  prefix.writeUInt32LE(payload.length, 4);
  const parts = [prefix, header, payload];
  let size = 2 + PREFIX_BYTES + header.length + payload.length;
  for (const part of parts) forEachSpecial(part, () => size++);

  const wire = Buffer.allocUnsafe(size);
  let end = wire.writeUInt8(DELIMITER, 0);
  for (const part of parts) {
    let start = 0;
    forEachSpecial(part, (position) => {
      if (position > start) end += part.copy(wire, end, start, position);
      wire[end++] = ESCAPE;
      wire[end++] = part.readUInt8(position) ^ FLIP;
      start = position + 1;
    });
    end += part.copy(wire, end, start);
  }
  wire[end] = DELIMITER;
  return wire;
}

/** Finds the whole frames in a stream that may be cut anywhere, in bounded memory. */
export class FrameDecoder {
  #buffer = Buffer.allocUnsafe(INITIAL_BUFFER_BYTES);
  #length = 0;
  #escaped = false;
  /** True at first too: a stream may open inside a payload that a user made look like a frame. */
  #skipping = true;

  push(chunk: Buffer): Frame[] {
    const frames: Frame[] = [];
    let start = 0;
    forEachSpecial(chunk, (position) => {
      this.#append(chunk, start, position);
      start = position + 1;
      if (chunk[position] === DELIMITER) {
        const frame = this.#finish();
        if (frame) frames.push(frame);
      } else if (this.#escaped) this.#skipping = true;
      else this.#escaped = true;
    });
    this.#append(chunk, start, chunk.length);
    return frames;
  }

  #append(chunk: Buffer, start: number, end: number): void {
    if (this.#skipping || start === end) return;
    const length = this.#length + end - start;
    if (length > MAX_FRAME_BYTES) {
      this.#skipping = true;
      return;
    }
    if (length > this.#buffer.length) {
      const larger = Buffer.allocUnsafe(Math.min(length * 2, MAX_FRAME_BYTES));
      this.#buffer.copy(larger, 0, 0, this.#length);
      this.#buffer = larger;
    }
    chunk.copy(this.#buffer, this.#length, start, end);
    if (this.#escaped) this.#buffer[this.#length] = chunk.readUInt8(start) ^ FLIP;
    this.#escaped = false;
    this.#length = length;
  }

  #finish(): Frame | undefined {
    const length = this.#skipping || this.#escaped ? 0 : this.#length;
    this.#length = 0;
    this.#skipping = this.#escaped = false;
    if (length < PREFIX_BYTES) return undefined;

    const buffer = this.#buffer;
    // An idle guest should not pin the memory that its largest reply needed.
    if (buffer.length > INITIAL_BUFFER_BYTES) {
      this.#buffer = Buffer.allocUnsafe(INITIAL_BUFFER_BYTES);
    }
    const headerBytes = buffer.readUInt32LE(0);
    const payloadBytes = buffer.readUInt32LE(4);
    if (headerBytes > MAX_HEADER_BYTES || payloadBytes > MAX_PAYLOAD_BYTES) return undefined;
    if (PREFIX_BYTES + headerBytes + payloadBytes !== length) return undefined;
    const body = Buffer.from(buffer.subarray(PREFIX_BYTES, length));
    return { header: body.subarray(0, headerBytes), payload: body.subarray(headerBytes) };
  }
}
