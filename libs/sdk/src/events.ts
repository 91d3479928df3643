import {
  EVENT_SUBJECT_PREFIX,
  lifecycleEvent,
  OffshootError,
  parseRequest,
  token,
  type LifecycleEvent,
} from '@offshoot/contracts';
import * as z from 'zod';
import type { Transport } from './transport';
import type { Feed } from './types';

const selection = z.strictObject({ project: token, id: token.optional() });

export async function lifecycleEvents(
  transport: Transport,
  of: z.input<typeof selection>,
  signal?: AbortSignal,
): Promise<Feed<LifecycleEvent>> {
  const { project, id = '*' } = parseRequest(selection, of);
  if (!transport.subscribe) {
    throw new OffshootError(
      'unsupported',
      'events come over NATS: connect with the transport "nats"',
    );
  }
  const messages = await transport.subscribe(`${EVENT_SUBJECT_PREFIX}${project}.${id}.*`);
  const end = () => void messages.destroy();
  signal?.addEventListener('abort', end);
  messages.once('close', () => signal?.removeEventListener('abort', end));
  if (signal?.aborted) end();
  return {
    async *[Symbol.asyncIterator]() {
      try {
        for await (const body of messages as AsyncIterable<Buffer>) {
          yield lifecycleEvent.parse(JSON.parse(body.toString()));
        }
      } catch (error) {
        signal?.throwIfAborted();
        if ((error as NodeJS.ErrnoException).code !== 'ERR_STREAM_PREMATURE_CLOSE') throw error;
      }
    },
    [Symbol.asyncDispose]: () => Promise.resolve(end()),
  };
}
