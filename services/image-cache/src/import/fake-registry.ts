import { once } from 'node:events';
import * as http from 'node:http';
import * as https from 'node:https';
import type { AddressInfo } from 'node:net';
import { text } from 'node:stream/consumers';
import { blobsOf, type TestImage } from '@offshoot/test-images';

export interface FakeRequest {
  method: string;
  url: URL;
  headers: http.IncomingHttpHeaders;
  body: string;
}

/** `serve` answers as a good registry would. */
export type Behaviour = (
  request: FakeRequest,
  response: http.ServerResponse,
  serve: () => void,
) => unknown;

/** For unit tests: a loopback server that misbehaves on request. Every tag means the first image. */
export class FakeRegistry {
  host = '';
  url = '';
  readonly requests: FakeRequest[] = [];
  behaviour: Behaviour = (_request, _response, serve) => serve();
  private readonly server: http.Server;

  private constructor(
    private readonly images: TestImage[],
    tls?: https.ServerOptions,
  ) {
    const listener: http.RequestListener = (incoming, response) =>
      void text(incoming).then((body) => {
        const { method = '', headers } = incoming;
        const request = { method, url: new URL(incoming.url ?? '', this.url), headers, body };
        this.requests.push(request);
        this.behaviour(request, response, () => this.serve(request, response));
      });
    this.server = tls ? https.createServer(tls, listener) : http.createServer(listener);
  }

  /** Pass Vitest's `onTestFinished`, which stops it. */
  static async start(
    onFinished: (stop: () => void) => void,
    images: TestImage[],
    tls?: https.ServerOptions,
  ): Promise<FakeRegistry> {
    const fake = new FakeRegistry(images, tls);
    await once(fake.server.listen(0, '127.0.0.1'), 'listening');
    onFinished(() => fake.server.close().closeAllConnections());
    fake.host = `127.0.0.1:${(fake.server.address() as AddressInfo).port}`;
    fake.url = `${tls ? 'https' : 'http'}://${fake.host}`;
    return fake;
  }

  requestsFor(ending: string): FakeRequest[] {
    return this.requests.filter(({ url }) => url.pathname.endsWith(ending));
  }

  private serve({ url, headers }: FakeRequest, response: http.ServerResponse): void {
    const name = url.pathname.split('/').at(-1) ?? '';
    const blob = name.includes(':')
      ? this.images.flatMap(blobsOf).find(({ digest }) => digest === name)
      : this.images[0]?.manifest;
    if (!blob) return void response.writeHead(404).end();
    const { data } = blob;
    const [, first, last] = /^bytes=(\d+)-(\d+)$/.exec(headers.range ?? '') ?? [];
    if (!first) return void response.end(data);
    response.writeHead(206, { 'content-range': `bytes ${first}-${last}/${data.length}` });
    response.end(data.subarray(Number(first), Number(last) + 1));
  }
}
