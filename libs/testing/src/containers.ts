import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import type { RunningServer, ServerKind } from './server';
import { waitFor } from './wait';

type Name = ServerKind['name'];

const WAYS = ['auto', 'containers', 'local'];

/** The image that deploy/compose.yaml would run in this environment. */
function imageOf(name: Name, env: NodeJS.ProcessEnv): string {
  const variable = `${name.toUpperCase()}_IMAGE`;
  const compose = readFileSync(join(checkoutRoot(), 'deploy/compose.yaml'), 'utf8');
  const image = env[variable] || new RegExp(`{${variable}:-(.+)}`).exec(compose)?.[1];
  if (!image) throw new Error(`deploy/compose.yaml has no default for ${variable}`);
  return image;
}

/**
 * The image to run a server from, or null for the local program. An image is never pulled, so a
 * test needs no network.
 */
export async function chooseImage(name: Name, env = process.env) {
  const way = env.OFFSHOOT_TEST_SERVERS || 'auto';
  if (!WAYS.includes(way)) throw new Error(`OFFSHOOT_TEST_SERVERS is one of ${WAYS.join(', ')}`);
  const image = imageOf(name, env);
  const obstacle = way === 'local' ? 'that was asked for' : await obstacleTo(image);
  if (!obstacle) return { image, news: `a container of ${image}` };
  if (way === 'containers') {
    throw new Error(`OFFSHOOT_TEST_SERVERS asks for containers, but ${obstacle}`);
  }
  return { image: null, news: `a local program, since ${obstacle}` };
}

async function obstacleTo(image: string): Promise<string | null> {
  const { getContainerRuntimeClient, ImageName } = await import('testcontainers');
  const client = await getContainerRuntimeClient().catch(() => null);
  if (!client) return 'no Docker engine answers';
  if (client.info.containerRuntime.host !== 'localhost') return 'the Docker engine is not local';
  const has = (wanted: string) => client.image.exists(ImageName.fromString(wanted));
  if (!(await has(image))) return `the Docker engine lacks the image ${image}`;
  // Ryuk removes what a killed test leaves, but Testcontainers would pull it.
  const ryuk = process.env.RYUK_CONTAINER_IMAGE || 'testcontainers/ryuk:0.14.0';
  if (!(await has(ryuk))) process.env.TESTCONTAINERS_RYUK_DISABLED = 'true';
  return null;
}

/** The server has the same port inside and outside, and its data in the container's own layer. */
export async function startContainer(
  kind: ServerKind,
  image: string,
  port: number,
  serves: () => Promise<boolean>,
): Promise<RunningServer> {
  const { GenericContainer, getContainerRuntimeClient, Wait } = await import('testcontainers');
  const client = await getContainerRuntimeClient();
  let id: string | undefined;
  class LoopbackContainer extends GenericContainer {
    constructor() {
      super(image);
      // Testcontainers publishes on every address, and on a port that a restart changes.
      this.createOpts.ExposedPorts = { [`${port}/tcp`]: {} };
      this.hostConfig.PortBindings = {
        [`${port}/tcp`]: [{ HostIp: '127.0.0.1', HostPort: `${port}` }],
      };
    }
    protected override containerCreated(created: string) {
      id = created;
      return Promise.resolve();
    }
  }
  const container = () => client.container.getById(id ?? '');
  const running = async () => (await container().inspect()).State.Running;
  const stop = async () => {
    if (id) await container().remove({ force: true, v: true });
    id = undefined;
  };
  const kill = async () => {
    if (await running()) await container().kill();
    await container().wait();
  };
  const ready = async () => {
    await waitFor(async () => (await serves()) || !(await running()));
    if (await running()) return;
    const output = await container().logs({ stdout: true, stderr: true, tail: 20 });
    throw new Error(`${image} ended as it started:\n${output.toString()}`);
  };
  try {
    await new LoopbackContainer()
      .withEntrypoint([kind.command])
      .withCommand(kind.args({ host: '0.0.0.0', port, dir: '/tmp' }))
      .withEnvironment(kind.env ?? {})
      // With no port declared this waits for nothing, and `ready` waits as for a local program.
      .withWaitStrategy(Wait.forAll([]))
      .start();
    await ready();
  } catch (error) {
    await stop();
    throw error;
  }
  const restart = async () => {
    await kill();
    await container().start();
    await ready();
  };
  return { port, kill, restart, stop };
}
