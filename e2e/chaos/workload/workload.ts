import { setTimeout as sleep } from 'node:timers/promises';
import { hasCode, OffshootError, type Sandbox } from '@offshoot/sdk';
import { damageTo, SandboxModel, type Heritage } from '../model/sandbox-model';
import { Violation } from '../model/violation';
import type { Random } from '../random';
import { Destroyed, Subject, type Surroundings } from './subject';

export const SHAPE = { vcpus: 1, memoryMib: 128 };
/** Creates keep it at the first. Forks and named snapshots take it up to the second. */
const POPULATION = { least: 6, most: 10 };
const STEPS = [15, 60] as const;
const THINK_MS = [50, 800] as const;
const FULL_RETRY_MS = 1000;
const REST_MS = [0, 4000] as const;
const CHECKPOINT_EVERY_MS = 15_000;

const WEIGHTS = {
  write: 12,
  readOne: 4,
  readCounter: 4,
  readAll: 2,
  probe: 3,
  pause: 4,
  checkpoint: 3,
  fork: 2,
  snapshot: 1,
  usage: 1,
};

/** Several users at once, each with one sandbox from its start to its deletion. */
export class Workload {
  /** The family of every sandbox that there has been. */
  readonly families = new Map<string, string>();
  private readonly lives = new Set<Promise<void>>();
  private made = 0;
  private ending = false;

  constructor(
    private readonly around: Surroundings,
    private readonly random: Random,
  ) {}

  /** Runs until `healed`. Then each sandbox is verified, stored, verified again and deleted. */
  async run(healed: Promise<unknown>): Promise<void> {
    const end = () => (this.ending = true);
    void healed.then(end, end);
    while (!this.ending) {
      if (this.lives.size < POPULATION.least) this.spawn((random) => this.create(random));
      await sleep(500);
    }
    while (this.lives.size > 0) await Promise.all(this.lives);
  }

  private spawn(life: (random: Random) => Promise<void>): void {
    const done = life(this.random.split(++this.made))
      .catch((error: unknown) => this.around.journal.fail(error))
      .finally(() => this.lives.delete(done));
    this.lives.add(done);
  }

  private async create(random: Random, from?: { name: string; heritage: Heritage }): Promise<void> {
    const { api, context } = this.around;
    const atMs = Date.now();
    try {
      const record = await api.call('sandbox.create', {
        ...(from ? { template: from.name } : { template: 'base', ...SHAPE }),
        timeoutMs: null,
        onLost: random.chance(0.5) ? 'recover' : 'keep',
        checkpointEveryMs: random.chance(0.3) ? CHECKPOINT_EVERY_MS : null,
      });
      this.spawn((own) => this.live(record, { atMs, ...from?.heritage }, own));
    } catch (error) {
      if (!(error instanceof OffshootError)) throw error;
      const fault =
        (error.code === 'no_space' && context.harms.full(atMs)) ||
        (from && hasCode(error, 'corrupt', 'not_found') && damageTo(context.harms, from.heritage));
      if (!fault) throw new Violation('bad-error', `create: ${error.code}: ${error.message}`);
      context.excuse(from?.name ?? 'base', error.code, fault);
    }
  }

  private async live(
    record: Sandbox,
    heritage: ConstructorParameters<typeof SandboxModel>[2],
    random: Random,
  ): Promise<void> {
    const { api, context, journal } = this.around;
    const model = new SandboxModel(context, record, heritage);
    const subject = new Subject(this.around, model, random);
    this.families.set(model.id, model.family);
    journal.note(`born ${model.id} on ${record.nodeId}, of the family ${model.family}`);
    try {
      await subject.revive();
      await subject.readCounter();
      for (let left = random.between(...STEPS); left > 0 && !this.ending; left--) {
        await sleep(random.between(...THINK_MS));
        await subject.revive();
        await this.step(subject);
      }
      await subject.verify();
      if (this.ending) {
        await subject.persist('it cannot be stored', () => subject.capture('sandbox.pause', true));
        await subject.verify();
      }
    } catch (error) {
      if (error instanceof Destroyed) context.excuse(model.id, 'sandbox given up', error.message);
      else journal.fail(error, model.id);
    }
    await api.call('sandbox.delete', { id: model.id });
  }

  private async step(subject: Subject): Promise<unknown> {
    const { random, model } = subject;
    const step = random.weighted(WEIGHTS);
    // Damage would spread to the copies, and excuse more than it must.
    const mayCopy = this.lives.size < POPULATION.most && !model.damage;
    switch (step) {
      case 'pause':
        await subject.capture('sandbox.pause', random.chance(0.3));
        if (mayCopy && random.chance(0.15)) await this.fork(subject);
        return sleep(random.between(...REST_MS));
      case 'checkpoint':
        return subject.capture('sandbox.checkpoint', random.chance(0.3));
      case 'fork':
        return mayCopy && this.fork(subject);
      case 'snapshot':
        return mayCopy && this.snapshot(subject);
      case 'usage':
        return this.usage(model);
      default:
        return subject[step]();
    }
  }

  private async fork(parent: Subject): Promise<void> {
    const { random, model } = parent;
    if (model.unsure) return;
    const request = { count: random.between(1, 2), spread: random.chance(0.5) };
    const atMs = Date.now();
    const { result, stale } = await parent.attempt('sandbox.fork', request, Infinity);
    const heritage = { ...model.heritage(false), atMs };
    for (const child of result?.sandboxes ?? [])
      this.spawn((own) => this.live(child, heritage, own));
    // Nobody can tell whether these were copied before their parent's rewind or after.
    for (const { id } of stale?.sandboxes ?? [])
      await this.around.api.call('sandbox.delete', { id });
  }

  private async snapshot(source: Subject): Promise<void> {
    const name = `snapshot-${++this.made}`;
    const request = { name, durable: source.random.chance(0.5) };
    const atMs = Date.now();
    const { result } = await source.attempt('sandbox.snapshot', request, Infinity);
    if (result && request.durable && result.durability !== 'store') {
      throw new Violation('false-record', `${name} has durability ${result.durability}`);
    }
    const heritage = result && { ...source.model.heritage(result.durability === 'store'), atMs };
    this.spawn(async (random) => {
      try {
        if (!heritage) return;
        await sleep(random.between(...REST_MS));
        await this.create(random, { name, heritage });
      } finally {
        // A durable snapshot whose upload failed is there all the same.
        await this.deleteTemplate(name);
      }
    });
  }

  /** A deletion is a write to the store, which a full one refuses. */
  private async deleteTemplate(name: string): Promise<void> {
    const { api, context } = this.around;
    for (; ; await sleep(FULL_RETRY_MS)) {
      const askedMs = Date.now();
      try {
        return void (await api.call('template.delete', { name }));
      } catch (error) {
        if (hasCode(error, 'not_found')) return;
        if (!hasCode(error, 'no_space') || !context.harms.full(askedMs)) throw error;
      }
    }
  }

  private async usage(model: SandboxModel): Promise<void> {
    const { api, journal } = this.around;
    model.billed((await api.call('usage.get', { sandboxId: model.id })).runningSeconds);
    journal.count('checks', 'usage');
  }
}
