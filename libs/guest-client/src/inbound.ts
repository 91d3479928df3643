import type { Duplex } from 'node:stream';
import { FrameDecoder, type Frame } from './frame';

/** Room for the largest frame, fully escaped, after all that an earlier host had asked for. */
const MAX_CREDIT_BYTES = 16 * 1024 * 1024;
/** What a guest with no credit may send in each pause. */
const TRICKLE_BYTES = 64 * 1024;
const PAUSE_MS = 1000;
/** Parsing even a tiny frame costs about as much as scanning this much. */
const FRAME_COST_BYTES = 256;

/**
 * Reads frames, and slows down a guest whose bytes answer nothing. Such a flood would take no
 * memory, but all the time of a process that serves other guests too.
 */
export class Inbound {
  #creditBytes = MAX_CREDIT_BYTES;

  /** `receive` says whether the frame was wanted. */
  follow(stream: Duplex, receive: (frame: Frame) => boolean): void {
    const decoder = new FrameDecoder();
    stream.on('data', (chunk: Buffer) => {
      if (stream.destroyed) return;
      this.#creditBytes -= chunk.length;
      for (const frame of decoder.push(chunk)) {
        // Twice its size covers the worst escaping.
        if (receive(frame)) this.#earn(2 * (frame.header.length + frame.payload.length) + 32);
        else this.#creditBytes -= FRAME_COST_BYTES;
      }
      if (this.#creditBytes >= 0) return;
      stream.pause();
      setTimeout(() => {
        this.#earn(TRICKLE_BYTES);
        stream.resume();
      }, PAUSE_MS).unref();
    });
    // The connector may have paused the stream after a handshake of its own.
    stream.resume();
  }

  #earn(bytes: number): void {
    this.#creditBytes = Math.min(this.#creditBytes + bytes, MAX_CREDIT_BYTES);
  }
}
