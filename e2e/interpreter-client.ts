import { once } from 'node:events';
import { request, type IncomingMessage } from 'node:http';
import { createInterface } from 'node:readline';
import { text } from 'node:stream/consumers';
import type { Client } from '@offshoot/sdk';

const PORT = 49999;

export type Line = { type: string } & Record<string, unknown>;

/** The interpreter service of one sandbox, as plain HTTP through a tunnel. */
export class Interpreter {
  constructor(
    private readonly client: Client,
    readonly id: string,
  ) {}

  async send(method: string, path: string, body?: object): Promise<IncomingMessage> {
    const tunnel = await this.client.tunnel({ id: this.id, port: PORT });
    const sent = request({ method, path, createConnection: () => tunnel });
    sent.setHeader('content-type', 'application/json').end(body && JSON.stringify(body));
    const [response] = (await once(sent, 'response')) as [IncomingMessage];
    return response;
  }

  async ask(method: string, path: string, body?: object) {
    const response = await this.send(method, path, body);
    const answer = await text(response);
    return { status: response.statusCode, body: answer ? (JSON.parse(answer) as unknown) : null };
  }

  /** Leaving the loop early disconnects. */
  async *stream(code: string, more: object = {}): AsyncGenerator<Line> {
    const response = await this.send('POST', '/execute', { code, ...more });
    if (response.statusCode !== 200) throw new Error(await text(response));
    try {
      // A byte outside ASCII would show as a wrong character.
      const input = response.setEncoding('latin1');
      for await (const line of createInterface({ input })) yield JSON.parse(line) as Line;
    } finally {
      response.destroy();
    }
  }

  async run(code: string, more?: object) {
    const lines: Line[] = [];
    for await (const line of this.stream(code, more)) lines.push(line);
    const all = (wanted: string) => lines.filter(({ type }) => type === wanted);
    const joined = (stream: string) =>
      all(stream).reduce((sum, line) => sum + String(line.text), '');
    return {
      stdout: joined('stdout'),
      stderr: joined('stderr'),
      results: all('result'),
      text: all('result').find((line) => line.is_main_result)?.text,
      error: all('error')[0],
      count: all('number_of_executions')[0]?.execution_count,
    };
  }

  /** The text of the code's last expression. An error throws. */
  async value(code: string, more?: object): Promise<unknown> {
    const { text, error } = await this.run(code, more);
    if (error) throw new Error(String(error.traceback));
    return text;
  }
}
