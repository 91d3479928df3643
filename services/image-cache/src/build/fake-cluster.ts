import { hash } from 'node:crypto';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { createServer, type IncomingMessage } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import type { Bus } from '@offshoot/bus';
import { api, OffshootError, type BlobRef, type Image, type RequestOf } from '@offshoot/contracts';
import { readTar } from '@offshoot/tar-reader';
import { pino } from 'pino';
import { unwatched, type Progress } from '../progress';
import { Turns } from '../turns';
import { Builder } from './builder';
import { BLANK_IMAGE } from './disk';

const digestOf = (bytes: string | Buffer) => `sha256:${hash('sha256', bytes)}`;
const blobOf = (text: string) => ({ digest: digestOf(text), sizeBytes: 1 });

export const fakeImage = (name: string, more: Partial<Image> = {}): Image => ({
  ...BLANK_IMAGE,
  layers: [blobOf(name)],
  diskBytes: 2 ** 30,
  ...more,
});

type Handler = (request: never) => unknown;

/** A real Builder among made-up services and guests, for unit tests. It notes what it is asked. */
export class FakeCluster {
  readonly calls: { name: string; request: unknown }[] = [];
  /** One line for each entry that a guest was sent. */
  readonly unpacked: string[] = [];
  readonly records = new Map<string, BlobRef[]>();
  readonly kept: BlobRef[] = [];
  readonly imports: string[] = [];
  /** What a guest answers when it is asked to pack anything. */
  packed: Buffer = Buffer.alloc(1024);
  /** By the last word of a call's name. */
  readonly handlers: Record<string, Handler> = {
    'find-image': ({ template }: { template: string }) =>
      template === 'base' ? { image: this.base, sizes: {}, template: { createdAt: null } } : null,
    find: () => null,
    'pick-node': () => ({ nodeId: 'fake', url: this.url }),
    read: () => ({ ...this.output(''), exit: { outcome: 'exited', exitCode: 0 } }),
    stat: () => 'missing',
    commit: () => [blobOf(`layer ${this.layers++}`)],
  };
  base = fakeImage('base', { defaults: { user: 'user', cwd: '/home', env: {} }, warmUp: [['w']] });
  readonly builder: Builder;
  private layers = 0;
  private url = '';
  private readonly server = createServer((request, response) => {
    if (request.method === 'GET') return void response.end(this.packed);
    this.unpack(request).then(
      () => response.end('{"ok":true,"result":{}}'),
      () => response.destroy(),
    );
  });

  constructor(private readonly dir: string) {
    const call = async ({ name }: { name: string }, request: unknown) => {
      const verb = name.replace(/.*\./, '');
      this.calls.push({ name: verb, request });
      return await this.handlers[verb]?.(request as never);
    };
    this.builder = new Builder({
      dir: join(dir, 'scratch'),
      clusterToken: 'token',
      log: pino({ level: 'silent' }),
      bus: { call } as Pick<Bus, 'call'>,
      converter: { convert: () => Promise.resolve([blobOf('scratch')]) },
      uploads: { use: (_project, digest, work) => work(join(dir, digest)) },
      importer: {
        import: (_project, source) => {
          const name = 'reference' in source ? source.reference : '';
          this.imports.push(name);
          if (name === 'typo') return Promise.reject(new OffshootError('not_found', 'no image'));
          return Promise.resolve(fakeImage(name, { defaults: { user: 'app', env: {} } }));
        },
      },
      turns: new Turns(),
      cache: {
        get: (key) => Promise.resolve(this.records.get(key) ?? null),
        put: (key, layers) => Promise.resolve(void this.records.set(key, layers)),
      },
    });
  }

  async start(): Promise<this> {
    await once(this.server.listen(0, '127.0.0.1'), 'listening');
    this.url = `http://127.0.0.1:${(this.server.address() as AddressInfo).port}`;
    return this;
  }

  stop(): void {
    this.server.close().closeAllConnections();
  }

  count(name: string): number {
    return this.calls.filter((call) => call.name === name).length;
  }

  /** A page of a command's output. */
  output(text: string) {
    const stdout = { data: Buffer.from(text).toString('base64'), next: 0 };
    return { stdout, stderr: { data: '', next: 0 }, exit: null };
  }

  /** Returns its digest. */
  upload(bytes: Buffer): string {
    writeFileSync(join(this.dir, digestOf(bytes)), bytes);
    return digestOf(bytes);
  }

  build(
    dockerfile: string,
    more: Partial<RequestOf<'template.build'>> = {},
    { project = 'default', ...progress }: Partial<Progress> & { project?: string } = {},
  ): Promise<Image> {
    const request = api['template.build'].request.parse({ name: 'built', dockerfile, ...more });
    const keep = (blobs: BlobRef[]) => Promise.resolve(void this.kept.push(...blobs));
    return this.builder.build(project, request, { ...unwatched, keep, ...progress });
  }

  private async unpack(request: IncomingMessage): Promise<void> {
    const folder = new URL(request.url ?? '', this.url).searchParams.get('path');
    for await (const entry of readTar(request)) {
      let text = entry.linkName.toString();
      for await (const { data } of entry.content()) text += data.toString();
      const name = `${folder}:${entry.name.toString('latin1')}`;
      const facts = [name, entry.type, entry.mode.toString(8), entry.uid, text];
      this.unpacked.push(facts.join(' ').trim());
    }
  }
}
