import type { RequestListener } from 'node:http';

type Event = { type: string } & Record<string, unknown>;

const usage = { input_tokens: 1, output_tokens: 1, total_tokens: 2 };

function anthropicEvents(text: string): Event[] {
  const message = { id: 'msg_1', type: 'message', role: 'assistant', model: 'any', usage };
  return [
    { type: 'message_start', message: { ...message, content: [] } },
    { type: 'content_block_start', index: 0, content_block: { type: 'text', text: '' } },
    { type: 'content_block_delta', index: 0, delta: { type: 'text_delta', text } },
    { type: 'content_block_stop', index: 0 },
    { type: 'message_delta', delta: { stop_reason: 'end_turn' }, usage },
    { type: 'message_stop' },
  ];
}

function openAiEvents(text: string): Event[] {
  const content = [{ type: 'output_text', text }];
  const item = { id: 'msg_1', type: 'message', role: 'assistant', content };
  return [
    { type: 'response.created', response: { id: 'resp_1' } },
    { type: 'response.output_item.done', output_index: 0, item },
    { type: 'response.completed', response: { id: 'resp_1', usage } },
  ];
}

function service(path: string, header: string, key: string, events: Event[]): RequestListener {
  return (request, response) =>
    request.resume().once('end', () => {
      // With this status a client falls back to plain requests.
      if (request.headers.upgrade) return void response.writeHead(426).end();
      if (request.url?.split('?')[0] !== path) return void response.writeHead(404).end();
      if (request.headers[header] !== key) return void response.writeHead(401).end();
      response.writeHead(200, { 'content-type': 'text/event-stream' });
      for (const event of events)
        response.write(`event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`);
      response.end();
    });
}

/** Stand-ins for the model makers' services, by host. They say `answer` to whoever has `key`. */
export const modelServices = (key: string, answer: string) =>
  new Map([
    ['api.anthropic.com', service('/v1/messages', 'x-api-key', key, anthropicEvents(answer))],
    [
      'api.openai.com',
      service('/v1/responses', 'authorization', `Bearer ${key}`, openAiEvents(answer)),
    ],
  ]);
