import type { Stack } from '@offshoot/testing';
import type { Random } from '../chaos/random';

const MOST_SANDBOXES = 4;
const PATHS = ['/dev/shm/mark', '~/mark'];

interface Held {
  id: string;
  isPaused: boolean;
  /** What was last written to its memory and to its disk. */
  mark: string;
}

const WEIGHTS = { create: 5, pause: 6, resume: 6, fork: 2, snapshot: 1, delete: 7 };
export type Operation = keyof typeof WEIGHTS;

/** Takes a few sandboxes through their lives at random, and checks each one's state after every start. */
export class Worker {
  private readonly held: Held[] = [];

  constructor(
    private readonly stack: Stack,
    private readonly random: Random,
  ) {}

  /** Does one operation, and returns its name. */
  async step(): Promise<Operation> {
    for (;;) {
      const operation = this.random.weighted(WEIGHTS);
      const hasRoom = this.held.length < MOST_SANDBOXES;
      if (operation === 'create') {
        if (!hasRoom) continue;
        await this.enter(await this.stack.create({ timeoutMs: null }));
        return operation;
      }
      const fits = ({ isPaused }: Held) =>
        operation === 'pause'
          ? !isPaused
          : operation === 'resume'
            ? isPaused
            : operation === 'delete' || hasRoom;
      const sandbox = this.random.pick(this.held.filter(fits));
      if (!sandbox) continue;
      await this[operation](sandbox);
      return operation;
    }
  }

  private async pause(sandbox: Held): Promise<void> {
    await this.stack.client.call('sandbox.pause', {
      id: sandbox.id,
      durable: this.random.chance(0.1),
    });
    sandbox.isPaused = true;
  }

  private async resume(sandbox: Held): Promise<void> {
    await this.stack.client.call('sandbox.resume', { id: sandbox.id });
    sandbox.isPaused = false;
    sandbox.mark = await this.use(sandbox.id, sandbox.mark);
  }

  private async fork({ id, mark }: Held): Promise<void> {
    const count = this.random.between(1, 3);
    const { sandboxes } = await this.stack.client.call('sandbox.fork', { id, count });
    for (const child of sandboxes) await this.enter(child.id, mark);
  }

  private async snapshot({ id, mark }: Held): Promise<void> {
    const name = `soak-${this.random.bytes(8).toString('hex')}`;
    await this.stack.client.call('sandbox.snapshot', { id, name });
    await this.enter(await this.stack.create({ template: name, timeoutMs: null }), mark);
    await this.stack.client.call('template.delete', { name });
  }

  private async delete(sandbox: Held): Promise<void> {
    this.held.splice(this.held.indexOf(sandbox), 1);
    await this.stack.client.call('sandbox.delete', { id: sandbox.id });
  }

  private async enter(id: string, inherited?: string): Promise<void> {
    this.held.push({ id, isPaused: false, mark: await this.use(id, inherited) });
  }

  /** Checks the mark that it should have, sometimes runs a command, and gives it a new mark. */
  private async use(id: string, expected: string | undefined): Promise<string> {
    const { client } = this.stack;
    const mark = this.random.bytes(16).toString('hex');
    for (const path of PATHS) {
      const found = expected && atob((await client.call('file.read', { id, path })).data);
      if (found !== expected) throw new Error(`${path} of ${id} holds ${found}, not ${expected}`);
      await client.call('file.write', { id, path, data: mark });
    }
    if (this.random.chance(0.1) && (await this.stack.sh(id, 'echo $HOSTNAME')) !== id) {
      throw new Error(`${id} has another's name`);
    }
    return mark;
  }
}
