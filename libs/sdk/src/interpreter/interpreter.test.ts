import { once } from 'node:events';
import { createServer } from 'node:http';
import { connect } from 'node:net';
import { addAbortSignal } from 'node:stream';
import { text } from 'node:stream/consumers';
import fc from 'fast-check';
import { describe, expect, it, onTestFinished } from 'vitest';
import { OffshootError } from '@offshoot/contracts';
import { Contexts, runCode, streamCode } from './interpreter';
import { codeEvents, MAX_LINE_BYTES } from './protocol';

const lines = (...objects) => objects.map((each) => `${JSON.stringify(each)}\n`).join('');

/** A server on loopback, and a client whose every tunnel leads there. */
async function fakeInterpreter(answer) {
  const requests = [];
  const server = createServer(async (request, response) => {
    requests.push(`${request.method} ${request.url} ${await text(request)}`.trim());
    answer(response);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  const tunnel = async (_, { signal = AbortSignal.any([]) }) =>
    addAbortSignal(signal, connect(server.address().port, '127.0.0.1'));
  return { client: { tunnel }, requests };
}

async function eventsOf(chunks: Iterable<Buffer>) {
  const events = [];
  for await (const event of codeEvents(chunks)) events.push(event);
  return events;
}

describe('runCode', () => {
  it('gathers output, results and the error', async () => {
    const error = { name: 'E', value: 'v', traceback: 't' };
    const { client, requests } = await fakeInterpreter((response) =>
      response.end(
        lines(
          ...[{ type: 'stdout', text: 'a' }, { type: 'keepalive' }, { type: 'stdout', text: 'b' }],
          { type: 'result', is_main_result: false, png: btoa('picture'), html: null },
          ...[
            { type: 'result', is_main_result: true, text: '4' },
            { type: 'error', ...error },
          ],
        ),
      ),
    );
    expect(await runCode(client, 's', '2+2', { context: { id: 'c' }, env: { A: 'b' } })).toEqual({
      stdout: 'ab',
      stderr: '',
      text: '4',
      error,
      results: [
        { png: Buffer.from('picture'), isMain: false },
        { text: '4', isMain: true },
      ],
    });
    expect(requests).toEqual([
      'POST /execute {"code":"2+2","context_id":"c","env_vars":{"A":"b"}}',
    ]);
    await expect(runCode(client, 's', '', { context: 'c', language: 'r' })).rejects.toThrow(
      'not both',
    );
    await expect(runCode(client, 's', '', { timeoutMs: 1 } as never)).rejects.toThrow(
      '"timeoutMs"',
    );
  });

  it.each([
    [
      'not_found',
      'answered 404: no context',
      (response) => response.writeHead(404).end('{"message":"no context"}'),
    ],
    ['corrupt', "not an interpreter's", (response) => response.end('<html>')],
    ['corrupt', "not an interpreter's", (response) => response.socket.end('SSH-2.0\r\n')],
    ['unavailable', 'may have run', (response) => response.write('\n', () => response.destroy())],
    ['unavailable', 'may have run', (response) => response.destroy()],
  ])('fails as %s, and does not run again: %s', async (code, message, answer) => {
    const { client, requests } = await fakeInterpreter(answer);
    await expect(runCode(client, 's', '')).rejects.toMatchObject({
      code,
      retryable: false,
      message: expect.stringContaining(message),
    });
    expect(requests).toHaveLength(1);
  });

  it.each(['an abort', 'leaving the loop'])('hangs up at %s', async (how) => {
    let closed;
    const { client } = await fakeInterpreter((response) => {
      closed = once(response, 'close');
      response.write(lines({ type: 'stdout', text: 'a' }));
    });
    const stop = new AbortController();
    const events = streamCode(client, 's', '', { signal: stop.signal });
    expect((await events.next()).value).toEqual({ type: 'stdout', text: 'a' });
    if (how === 'an abort') {
      stop.abort(new Error('enough'));
      await expect(events.next()).rejects.toThrow('enough');
    } else await events.return();
    await closed;
  });
});

it("keeps a context's id within its path", async () => {
  const { client, requests } = await fakeInterpreter((response) => response.end());
  await new Contexts(client, 's').restart('a/b?');
  expect(requests).toEqual(['POST /contexts/a%2Fb%3F/restart']);
});

describe('the lines of an answer', () => {
  const seeded = { seed: 1, numRuns: 300 };

  it('are the same wherever the chunks end', () =>
    fc.assert(
      fc.asyncProperty(
        fc.array(fc.string({ unit: 'binary' })),
        fc.array(fc.nat(200)),
        async (texts, cuts) => {
          const events = texts.map((text) => ({ type: 'stderr', text }));
          const body = Buffer.from(lines(...events));
          const ends = [0, ...cuts.sort((a, b) => a - b), Infinity];
          expect(
            await eventsOf(ends.slice(1).map((end, n) => body.subarray(ends[n], end))),
          ).toEqual(events);
        },
      ),
      seeded,
    ));

  it('give events or a named error, whatever they hold', () => {
    const field = fc.constantFrom('text', 'png', 'name', 'value', 'traceback', 'data');
    const line = fc
      .tuple(fc.constantFrom('stdout', 'result', 'error'), fc.dictionary(field, fc.jsonValue()))
      .map(([type, fields]) => lines({ ...fields, type }));
    return fc.assert(
      fc.asyncProperty(
        fc.array(fc.oneof(line, fc.json(), fc.uint8Array()), { maxLength: 3 }),
        async (chunks) => {
          const outcome = await eventsOf(chunks.map((chunk) => Buffer.from(chunk))).catch(
            (error) => error,
          );
          expect(Array.isArray(outcome) || outcome instanceof OffshootError).toBe(true);
        },
      ),
      seeded,
    );
  });

  it('are bounded', async () => {
    const half = Buffer.alloc(MAX_LINE_BYTES / 2 + 1, 'x');
    await expect(eventsOf([half, half])).rejects.toMatchObject({ code: 'too_large' });
  });
});
