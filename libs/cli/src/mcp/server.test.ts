import { Client } from '@modelcontextprotocol/sdk/client/index.js';
import { InMemoryTransport } from '@modelcontextprotocol/sdk/inMemory.js';
import fc from 'fast-check';
import { readFileSync } from 'node:fs';
import { expect, it, onTestFinished, vi } from 'vitest';
import { Excerpt, listing, MAX_IMAGE_BYTES, MAX_TEXT_BYTES } from './content';
import { createServer } from './server';

const png = (bytes = 8) => Buffer.concat([Buffer.from('\x89PNG\r\n\x1a\n', 'latin1')], bytes);

/** The official client, on a server whose every sandbox is `fakeSandbox`. */
async function connected(fakeSandbox = {}) {
  const { server } = createServer(
    '1',
    async () => ({ sandbox: { attach: () => fakeSandbox } }) as never,
  );
  const client = new Client({ name: 'test', version: '1' });
  const [near, far] = InMemoryTransport.createLinkedPair();
  await Promise.all([server.connect(far), client.connect(near)]);
  onTestFinished(() => client.close());
  const call = (name, input = {}, options?) =>
    client.callTool({ name, arguments: { sandboxId: 's', ...input } }, undefined, options);
  return { client, call };
}

it('gives every field of every tool a type, and the manual names every tool', async () => {
  const manual = readFileSync(
    new URL('../../../../docs/reference/mcp.md', import.meta.url),
    'utf8',
  );
  for (const { name, inputSchema } of (await (await connected()).client.listTools()).tools) {
    expect(manual).toContain(`\`${name}\``);
    expect(inputSchema.additionalProperties, name).toBe(false);
    for (const [field, schema] of Object.entries(inputSchema.properties)) {
      expect(schema.type ?? schema.anyOf, `${name}.${field}`).toBeDefined();
    }
  }
});

it('shows as many charts as fit, and a traceback with no colours', async () => {
  const pictures = [
    png(MAX_IMAGE_BYTES - 100),
    png(200),
    Buffer.from('junk'),
    ...Array(7).fill(png()),
  ];
  const { call } = await connected({
    async *streamCode() {
      for (const png of pictures) yield { type: 'result', result: { png } };
      yield { type: 'error', error: { name: 'E', value: 'v', traceback: '\x1b[31mline 1\x1b[0m' } };
    },
  });
  const { isError, content } = await call('run_code', { code: '' });
  expect(isError).toBe(true);
  expect(content.map((each) => each.mimeType ?? each.text)).toEqual([
    ...['error:\nE: v\nline 1', 'image/png', expect.stringContaining('200 bytes is left out')],
    ...[
      '[a damaged image is left out]',
      ...Array(5).fill('image/png'),
      '[2 more images are left out]',
    ],
  ]);
});

it('keeps the output of code that runs out of time', async () => {
  const { call } = await connected({
    async *streamCode(_, { signal }) {
      yield { type: 'stdout', text: 'so far' };
      await vi.waitUntil(() => signal.aborted, 60_000);
      throw signal.reason;
    },
  });
  expect(await call('run_code', { code: '', timeoutMs: 1 })).toMatchObject({
    isError: true,
    content: [
      { text: 'stdout:\nso far' },
      { text: expect.stringContaining('interrupted after 1 ms') },
    ],
  });
});

it('reports progress until a screenshot comes, as an image', async () => {
  vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval'] });
  onTestFinished(() => void vi.useRealTimers());
  const screenshot = () => vi.advanceTimersByTimeAsync(11_000).then(() => png());
  const { call } = await connected({ desktop: { screenshot } });
  const onprogress = vi.fn();
  expect((await call('screenshot', {}, { onprogress })).content).toEqual([
    { type: 'image', mimeType: 'image/png', data: png().toString('base64') },
  ]);
  expect(onprogress.mock.calls.flat()).toEqual([{ progress: 5 }, { progress: 10 }]);
  expect(vi.getTimerCount()).toBe(0);
});

it('halves a page until it fits', async () => {
  const item = { name: 'x'.repeat(MAX_TEXT_BYTES / 4) };
  const { content } = await listing(async (limit) => ({
    items: Array(limit).fill(item),
    next: `${limit}`,
  }));
  expect(content[0].text.split('\n').slice(3)).toEqual([
    '[there are more: call again with after="3"]',
  ]);
});

it('excerpts a stream alike, however it is cut up', () => {
  fc.assert(
    fc.property(fc.array(fc.string()), (pieces) => {
      const excerpt = new Excerpt(20);
      for (const piece of pieces) excerpt.add(piece);
      const all = pieces.join('');
      const cut = `${all.slice(0, 10)}\n[${all.length - 20} bytes left out]\n${all.slice(-10)}`;
      expect(excerpt.toString()).toBe(all.length > 20 ? cut : all);
    }),
    { seed: 1 },
  );
});
