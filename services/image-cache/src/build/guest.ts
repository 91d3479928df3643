import * as http from 'node:http';
import { json } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { StringDecoder } from 'node:string_decoder';
import type { Bus } from '@offshoot/bus';
import {
  BUILD_LEASE_MS,
  BUILD_RENEWAL_MS,
  builderCalls,
  buildFilesRoute,
  OffshootError,
  openReply,
  randomId,
  type BlobRef,
  type Bootable,
  type BuildExit,
  type Call,
} from '@offshoot/contracts';
import type { RunAction } from '@offshoot/dockerfile';
import { repeat, requestPeer, untilAborted, type Repeating } from '@offshoot/service';
import type { Logger } from '@offshoot/telemetry';
import * as z from 'zod';

export interface GuestParts {
  bus: Pick<Bus, 'call'>;
  clusterToken: string;
  log: Logger;
}

/** A guest on a node, which lives until `close` or until this process stops renewing it. */
export class BuildGuest {
  private readonly guestId = randomId();
  private readonly lost = new AbortController();
  private readonly signal: AbortSignal;
  private renewal: Repeating | undefined;

  /** `signal` ends whatever is in progress. The guest must still be closed. */
  constructor(
    private readonly parts: GuestParts,
    private readonly node: { nodeId: string; url: string },
    signal: AbortSignal,
  ) {
    this.signal = AbortSignal.any([signal, this.lost.signal]);
  }

  async boot(bootable: Bootable): Promise<void> {
    const { guestId } = this;
    await this.call(builderCalls.open, { guestId, bootable });
    let renewedMs = performance.now();
    this.renewal = repeat(
      "renewing a build's guest",
      BUILD_RENEWAL_MS,
      this.parts.log,
      async () => {
        try {
          await this.call(builderCalls.renew, { guestId });
          renewedMs = performance.now();
        } catch (error) {
          // A transfer to a node that has vanished would otherwise wait out the step's timeout.
          if (performance.now() - renewedMs > BUILD_LEASE_MS) this.lost.abort(error);
          if (!this.signal.aborted) throw error;
        }
      },
    );
  }

  /** Passes on the command's output as it comes. */
  async run(
    action: RunAction,
    timeoutMs: number,
    write: (text: string) => void,
  ): Promise<BuildExit> {
    const { program, env, user, cwd } = action;
    const command = { guestId: this.guestId, commandId: randomId() };
    await this.call(builderCalls.start, { ...command, program, env, user, cwd, timeoutMs });
    const decoders = { stdout: new StringDecoder(), stderr: new StringDecoder() };
    for (let offsets = { stdoutOffset: 0, stderrOffset: 0 }; ;) {
      const reply = await this.call(builderCalls.read, { ...command, ...offsets });
      for (const stream of ['stdout', 'stderr'] as const) {
        const bytes = Buffer.from(reply[stream].data, 'base64');
        const text = reply.exit ? decoders[stream].end(bytes) : decoders[stream].write(bytes);
        if (text !== '') write(text);
      }
      if (reply.exit) return reply.exit;
      offsets = { stdoutOffset: reply.stdout.next, stderrOffset: reply.stderr.next };
    }
  }

  async mkdir(path: string, user?: string): Promise<void> {
    await this.call(builderCalls.mkdir, { guestId: this.guestId, path, user });
  }

  stat(path: string, follow = true) {
    return this.call(builderCalls.stat, { guestId: this.guestId, path, follow });
  }

  async *list(path: string): AsyncGenerator<string> {
    let after: string | undefined;
    do {
      const page = await this.call(builderCalls.list, { guestId: this.guestId, path, after });
      yield* page.names;
      after = page.names.length > 0 ? (page.next ?? undefined) : undefined;
    } while (after !== undefined);
  }

  /** A tar of what a folder holds, or of one entry named `file`. */
  async *pack(path: string): AsyncGenerator<Buffer> {
    try {
      const response = await this.send('GET', { path }, []);
      if (response.statusCode !== 200) openReply(await json(response), z.never());
      yield* response as AsyncIterable<Buffer>;
    } catch (error) {
      throw this.explain(error);
    }
  }

  /** Merges a tar into the folder `path`. */
  async unpack(
    target: { path: string; owner?: string; mode?: string },
    tar: AsyncIterable<Uint8Array>,
  ): Promise<void> {
    try {
      openReply(await json(await this.send('PUT', target, tar)), z.object({}));
    } catch (error) {
      throw this.explain(error);
    }
  }

  commit(): Promise<BlobRef[]> {
    return this.call(builderCalls.commit, { guestId: this.guestId });
  }

  /** Never fails: a guest that cannot be reached goes when its lease ends. */
  async close(): Promise<void> {
    const { bus, log } = this.parts;
    this.lost.abort(new OffshootError('unavailable', "the build's guest is closed"));
    await this.renewal?.stop();
    await bus
      .call(builderCalls.close, { guestId: this.guestId }, this.node.nodeId)
      .catch((err: unknown) => log.warn({ err }, "a build's guest stays until its lease ends"));
  }

  private async call<Request extends z.ZodType, Result extends z.ZodType>(
    call: Call<Request, Result>,
    request: z.input<Request>,
  ): Promise<z.output<Result>> {
    this.signal.throwIfAborted();
    return untilAborted(this.parts.bus.call(call, request, this.node.nodeId), this.signal);
  }

  private send(
    method: string,
    query: Record<string, string | undefined>,
    body: AsyncIterable<Uint8Array> | [],
  ): Promise<http.IncomingMessage> {
    const url = new URL(this.node.url + buildFilesRoute.path);
    for (const [name, value] of Object.entries({ ...query, guestId: this.guestId })) {
      if (value !== undefined) url.searchParams.set(name, value);
    }
    const headers = { authorization: `Bearer ${this.parts.clusterToken}` };

    return new Promise((resolve, reject) => {
      const request = requestPeer(url, { method, headers, signal: this.signal }).once(
        'response',
        resolve,
      );
      // The body's own failure must be heard before the broken connection that it causes.
      async function* watched() {
        try {
          yield* body;
        } catch (error) {
          reject(error instanceof Error ? error : new Error(String(error)));
          throw error;
        }
      }
      pipeline(watched, request.on('error', reject)).catch(reject);
    });
  }

  private explain(cause: unknown): unknown {
    if (this.signal.aborted) return this.signal.reason;
    if (cause instanceof OffshootError) return cause;
    const message = `a transfer of files with node ${this.node.nodeId} broke off`;
    return new OffshootError('unavailable', message, { cause });
  }
}
