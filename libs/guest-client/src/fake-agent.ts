import { Duplex } from 'node:stream';
import { encodeFrame, FrameDecoder } from './frame';

export interface FakeRequest {
  session: string;
  id: number;
  op: string;
  key?: string;
  params: Record<string, unknown>;
  payload: Buffer;
}

/** For unit tests: records what a client sends, and answers only as it is told. */
export class FakeAgent {
  readonly requests: FakeRequest[] = [];
  onRequest: (request: FakeRequest) => void = () => undefined;
  /** The newest connection. */
  stream!: Duplex;
  connections = 0;
  /** While set, the agent takes no more bytes; `unstall` goes on. */
  stalled = false;
  unstall: () => void = () => undefined;

  readonly connect = (): Promise<Duplex> => {
    const decoder = new FrameDecoder();
    this.connections++;
    this.stream = new Duplex({
      read: () => undefined,
      write: (chunk: Buffer, _encoding, done) => {
        for (const { header, payload } of decoder.push(chunk)) {
          const request = { ...(JSON.parse(header.toString()) as FakeRequest), payload };
          this.requests.push(request);
          queueMicrotask(() => this.onRequest(request));
        }
        if (!this.stalled) return done();
        this.unstall = () => {
          this.stalled = false;
          done();
        };
      },
    });
    return Promise.resolve(this.stream);
  };

  /** The bytes of a reply, whose `body` has a `result` or an `error`. */
  wire({ session, id }: FakeRequest, body: object, payload: Buffer = Buffer.alloc(0)): Buffer {
    return encodeFrame(Buffer.from(JSON.stringify({ session, id, ...body })), payload);
  }

  answer(request: FakeRequest, result: unknown, payload?: Buffer): void {
    this.stream.push(this.wire(request, { result }, payload));
  }
}
