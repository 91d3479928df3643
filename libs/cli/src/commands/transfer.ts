import { once } from 'node:events';
import { createServer, type AddressInfo, type Socket } from 'node:net';
import { pipeline } from 'node:stream/promises';
import { InvalidArgumentError, type Command } from 'commander';
import { openClient } from '../client';
import { copy } from '../copy/copy';
import { GuestTree } from '../copy/guest-tree';
import { LocalTree } from '../copy/local-tree';
import { parseLocation } from '../copy/location';
import { jsonFlag } from '../flags';
import { note, printResult, type JsonFlag } from '../output';
import { ownStreams } from '../run/sinks';
import { interruption } from '../signals';
import { LOOPBACK } from '../stack/settings';

const MAX_CONNECTIONS = 256;

interface CopyFlags extends JsonFlag {
  user?: string;
  followLink?: boolean;
}

async function cp(from: string, to: string, flags: CopyFlags): Promise<void> {
  const [source, target] = [parseLocation(from), parseLocation(to)];
  const id = source.id ?? target.id;
  if (id === undefined || (source.id !== undefined && target.id !== undefined)) {
    throw new Error('exactly one side must be ID:PATH; write a local path with a colon as ./PATH');
  }
  if (to === '-' && flags.json) throw new Error('--json and the file cannot both go to stdout');
  const client = await openClient();
  // A missing sandbox and a missing file give the same code, so the sandbox is looked up first.
  if ((await client.call('sandbox.get', { id })).state === 'deleted') {
    throw new Error(`sandbox ${id} was deleted`);
  }
  const { user } = flags;
  if (to === '-') {
    const content = await client.download({ id, path: source.path, user });
    for await (const chunk of content) await ownStreams('stdout', chunk as Buffer);
  } else if (from === '-') {
    if (target.path.endsWith('/')) throw new Error('stdin has no name: give the path of a file');
    const { sizeBytes } = await client.upload({ id, path: target.path, user }, process.stdin);
    printResult(flags, { files: 1, folders: 0, links: 0, skipped: 0, bytes: sizeBytes }, []);
  } else {
    const signal = interruption();
    const side = ({ id, path }: typeof source) => ({
      path,
      tree: id === undefined ? new LocalTree(signal) : new GuestTree(client, { id, user }, signal),
    });
    const options = { followLink: flags.followLink, warn: note, signal };
    printResult(flags, await copy(side(source), side(target), options), []);
  }
}

export function parsePorts(text: string): { local: number; guest: number } {
  const [, local, guest] = /^(?:(\d+):)?(\d+)$/.exec(text) ?? [];
  const ports = { local: Number(local ?? guest), guest: Number(guest) };
  if (ports.guest >= 1 && Math.max(ports.local, ports.guest) <= 65_535) return ports;
  throw new InvalidArgumentError('It must be PORT or LOCAL:PORT, with ports up to 65535.');
}

async function forward(id: string, ports: ReturnType<typeof parsePorts>, flags: JsonFlag) {
  const client = await openClient();
  const { state } = await client.call('sandbox.get', { id });
  if (state !== 'running') throw new Error(`sandbox ${id} is ${state}`);
  // A closed port in the guest should look closed at once, so these are not retried.
  const tunnels = await openClient({ retryForMs: 0 });
  const signal = interruption();

  async function join(socket: Socket): Promise<void> {
    socket.on('error', () => socket.destroy());
    let tunnel;
    try {
      tunnel = await tunnels.tunnel({ id, port: ports.guest });
    } catch (error) {
      note((error as Error).message);
      return void socket.resetAndDestroy();
    }
    // Either peer may hang up at any time, which is no fault of ours.
    await Promise.allSettled([pipeline(socket, tunnel), pipeline(tunnel, socket)]);
    socket.destroy();
    tunnel.destroy();
  }

  const server = createServer({ allowHalfOpen: true, noDelay: true }, (s) => void join(s));
  server.maxConnections = MAX_CONNECTIONS;
  try {
    await once(server.listen(ports.local, LOOPBACK), 'listening');
  } catch (cause) {
    const { code } = cause as NodeJS.ErrnoException;
    const hint = `0:${ports.guest} takes a free one`;
    throw new Error(`cannot listen on port ${ports.local} (${code}); ${hint}`, { cause });
  }
  server.on('error', (error) => note(error.message));
  const { port } = server.address() as AddressInfo;
  printResult(flags, { host: LOOPBACK, port, guestPort: ports.guest }, [`${LOOPBACK}:${port}`]);
  note(`forwarding to port ${ports.guest} of ${id}; Ctrl-C stops it`);
  if (!signal.aborted) await once(signal, 'abort');
}

export function addTransferCommands(program: Command): void {
  program
    .command('cp <SRC> <DST>')
    .description('copy files to or from ID:PATH; - is stdin or stdout')
    .option(
      '--user <U>',
      'the guest user who owns new files, and whose home relative paths start at',
    )
    .option('-L, --follow-link', 'if SRC is a symbolic link, copy what it points to')
    .addOption(jsonFlag())
    .action(cp);
  program
    .command('forward <ID>')
    .argument('<[LOCAL:]PORT>', 'a LOCAL of 0 takes any free port', parsePorts)
    .description("make a guest's TCP port reachable on 127.0.0.1")
    .addOption(jsonFlag())
    .action(forward);
}
