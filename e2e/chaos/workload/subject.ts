import { createHash } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  hasCode,
  OffshootError,
  type OperationName,
  type RequestOf,
  type ResultOf,
} from '@offshoot/sdk';
import { TIMEOUT_SCALE } from '@offshoot/testing';
import type { Journal } from '../journal';
import type { ModelContext, SandboxModel } from '../model/sandbox-model';
import { Violation } from '../model/violation';
import type { Random } from '../random';
import { PATIENCE_MS, type Api } from './api';
import * as guest from './guest';

const GIVE_UP_MS = 15_000 * TIMEOUT_SCALE;
const POLL_MS = 500;
const MAX_DAMAGED_REWINDS = 2;
const MAX_FILE_BYTES = 200_000;

const md5 = (bytes: Buffer) => createHash('md5').update(bytes).digest('hex');

export interface Surroundings {
  api: Api;
  journal: Journal;
  context: ModelContext;
  nodeIds: () => string[];
}

/** A fault destroyed the sandbox, and the model excuses that. */
export class Destroyed extends Error {}

/** One sandbox as its user handles it. The model is shown all that comes back. */
export class Subject {
  readonly id: string;
  private files = 0;
  /** When the last call that succeeded was answered. */
  private repliedMs = 0;

  constructor(
    private readonly around: Surroundings,
    readonly model: SandboxModel,
    readonly random: Random,
  ) {
    this.id = model.id;
  }

  /**
   * Makes a call, and then looks at the record. There is no result if the call failed in a way that
   * the model allows, or if the sandbox was rewound meanwhile.
   */
  async attempt<Name extends OperationName>(
    name: Name,
    request: Omit<RequestOf<Name>, 'id'>,
    giveUpMs = GIVE_UP_MS,
  ): Promise<{ result?: ResultOf<Name>; stale?: ResultOf<Name>; error?: OffshootError }> {
    const { model, id } = this;
    const [before, rewinds, askedMs] = [model.record, model.rewinds, Date.now()];
    try {
      const result = await this.around.api.call(
        name,
        { id, ...request } as RequestOf<Name>,
        giveUpMs,
      );
      this.repliedMs = Date.now();
      await this.look();
      return model.rewinds === rewinds ? { result } : { stale: result };
    } catch (error) {
      if (!(error instanceof OffshootError)) throw error;
      await this.look();
      const lacksFile = name === 'file.read' && error.code === 'not_found';
      if (!error.retryable && !lacksFile) model.refused(name, error, askedMs, before);
      // A guest whose layers are damaged runs on, and is of no more use.
      if (error.code === 'corrupt' && before.state === 'running') throw new Destroyed(model.damage);
      return model.rewinds === rewinds ? { error } : {};
    }
  }

  /** Does what it takes to have it running, with the model sure of its files. */
  async revive(): Promise<void> {
    const { model, random } = this;
    await this.look();
    let last: OffshootError | undefined;
    for (const deadline = Date.now() + PATIENCE_MS; Date.now() < deadline; await sleep(POLL_MS)) {
      const { state } = model.record;
      if (state === 'running') {
        if (model.unsure) await this.survey();
        if (model.record.state === 'running' && !model.unsure) return;
      } else if (state === 'paused' || (state === 'lost' && random.chance(0.2))) {
        // Otherwise a lost one gets time to come back by itself.
        last = await this.resume(state === 'lost');
        if (!last && model.record.state === 'running' && !model.unsure) return;
      } else await this.look();
    }
    const { state, cause } = model.record;
    throw new Violation('hang', `it stays ${state} (${cause}); resuming it: ${last?.message}`);
  }

  async write(): Promise<void> {
    const { random, model } = this;
    const bytes = random.bytes(random.between(1, MAX_FILE_BYTES));
    const path = `${random.pick(guest.FOLDERS)}/${this.id}-${++this.files}`;
    const askedMs = Date.now();
    const request = { path, data: bytes.toString('base64'), encoding: 'base64' } as const;
    // The model never hears of a write that was not acknowledged, or that raced a rewind.
    if (!(await this.attempt('file.write', request)).result) return;
    model.wrote({ path, sizeBytes: bytes.length, md5: md5(bytes), ackedMs: this.repliedMs });
    model.answered(askedMs);
  }

  async readOne(): Promise<void> {
    const write = this.random.pick(this.model.writes);
    if (!write) return;
    const data = await this.read(write.path);
    if (data === undefined) return;
    this.model.read(write, data === null ? null : md5(Buffer.from(data, 'base64')));
    this.around.journal.count('checks', 'checksums');
  }

  /** Starts the counter if it has never counted. Undefined if it could not be read. */
  async readCounter(): Promise<ReturnType<typeof guest.parseCounter> | undefined> {
    const data = await this.read(guest.COUNTER_FILE);
    if (data === undefined) return undefined;
    const reading = guest.parseCounter(data ?? '');
    this.model.counted(reading.count);
    this.around.journal.count('checks', 'counter readings');
    if (data === null) await this.attempt('command.start', { script: guest.COUNTER_SCRIPT });
    return reading;
  }

  /** Has the counter measure its longest gap from now on. */
  forgetGaps(): Promise<void> {
    const tell = async () => (await this.exec(guest.FORGET_GAPS_SCRIPT)) !== undefined;
    return this.persist('its counter cannot be reset', tell);
  }

  /** Whether every file was checked. */
  async readAll(): Promise<boolean> {
    const { model } = this;
    const askedMs = Date.now();
    const stdout = await this.exec(guest.checksumScript(model.writes.map(({ path }) => path)));
    if (stdout === undefined) return false;
    const sums = guest.parseChecksums(stdout);
    for (const write of model.writes) model.read(write, sums.get(write.path) ?? null);
    model.answered(askedMs);
    this.around.journal.count('checks', 'checksums', model.writes.length);
    return true;
  }

  async probe(): Promise<void> {
    const askedMs = Date.now();
    const stdout = await this.exec(guest.probeScript(`${this.id}-${++this.files}`));
    if (stdout === undefined) return;
    this.model.probed(guest.parseProbe(stdout), askedMs);
    this.model.answered(askedMs);
    this.around.journal.count('checks', 'commands, clocks and hostnames');
  }

  /** Whether it was acknowledged. */
  async capture(name: 'sandbox.pause' | 'sandbox.checkpoint', durable: boolean): Promise<boolean> {
    const askedMs = Date.now();
    const { result } = await this.attempt(name, { durable });
    if (result) this.model.captured(result, askedMs, durable);
    return result !== undefined;
  }

  /** Checks every file, and that the counter still counts, however many tries that takes. */
  async verify(): Promise<void> {
    await this.persist('its files cannot be read', () => this.readAll());
    let earlier: number | undefined;
    await this.persist('its counter stands still', async () => {
      const count = (await this.readCounter())?.count;
      earlier = Math.min(earlier ?? Infinity, count ?? Infinity);
      return count !== undefined && count > earlier;
    });
    this.around.journal.count('checks', 'whole sandboxes');
  }

  async persist(problem: string, succeeds: () => Promise<boolean>): Promise<void> {
    for (const deadline = Date.now() + PATIENCE_MS; Date.now() < deadline; await sleep(POLL_MS)) {
      await this.revive();
      if (await succeeds()) return;
    }
    throw new Violation('hang', problem);
  }

  private async look(): Promise<void> {
    const { api, journal } = this.around;
    const askedMs = Date.now();
    const record = await api.call('sandbox.get', { id: this.id });
    if (record.sequence !== this.model.record.sequence) {
      const { state, nodeId, epoch, snapshotId, durability, stored, recovery, cause } = record;
      const shown = { state, nodeId, epoch, snapshotId, durability, stored, recovery, cause };
      journal.note(`record ${this.id} ${JSON.stringify(shown)}`);
    }
    this.model.see(record, askedMs);
    // A snapshot whose memory is damaged may start well, and die at the same page each time.
    const { damage, rewinds } = this.model;
    const diesOfDamage = /checksum/.test(record.recovery?.cause ?? '');
    if (damage && diesOfDamage && rewinds >= MAX_DAMAGED_REWINDS) throw new Destroyed(damage);
  }

  private async resume(recover: boolean): Promise<OffshootError | undefined> {
    const { around, model, random } = this;
    const nodeId = random.chance(0.5) ? random.pick(around.nodeIds()) : undefined;
    const { error } = await this.attempt('sandbox.resume', { recover, nodeId, queueMs: 2000 }, 0);
    if (!error || error.retryable || !['paused', 'lost'].includes(model.record.state)) return error;
    const fault = model.beyondRecovery();
    if (fault && error.code !== 'no_space') throw new Destroyed(fault);
    return error;
  }

  /** A node that is told to stop pauses its guests, and an exec then waits for somebody to resume. */
  private async resumingFor<T>(exec: Promise<T>): Promise<T> {
    const { api, journal } = this.around;
    const ended = exec.then(
      () => true,
      () => true,
    );
    while (!(await Promise.race([ended, sleep(GIVE_UP_MS, false, { ref: false })]))) {
      const { state, cause } = await api.call('sandbox.get', { id: this.id });
      if (state !== 'paused' || cause?.includes('moving off')) continue;
      journal.note(`an exec waits for ${this.id}, which is paused: ${cause}`);
      await this.look();
      await this.resume(false);
    }
    return exec;
  }

  /** Undefined if the command could not be run. */
  private async exec(script: string): Promise<string | undefined> {
    const attempt = this.attempt('sandbox.exec', { script, user: 'root' });
    const { result } = await this.resumingFor(attempt);
    if (!result) return undefined;
    const { outcome, exitCode, stdout, stderr, cause } = result;
    if (outcome === 'sandbox_lost') return void this.model.reportedLost(cause);
    // The model judges a file that is missing.
    if (exitCode === 0 || stderr.includes('No such file')) return stdout;
    throw new Violation('fault-as-result', `a command ended as ${outcome} ${exitCode}: ${stderr}`);
  }

  /** Base64, or null if the file is missing. */
  private async read(path: string): Promise<string | null | undefined> {
    const askedMs = Date.now();
    const { result, error } = await this.attempt('file.read', { path });
    if (result) this.model.answered(askedMs);
    return hasCode(error, 'not_found') ? null : result?.data;
  }

  /** Finds out how far a rewind went. */
  private async survey(): Promise<void> {
    const sizes = new Map<string, number>();
    const askedMs = Date.now();
    for (const path of guest.FOLDERS) {
      const { result } = await this.attempt('file.list', { path });
      if (!result) return;
      for (const entry of result.entries) sizes.set(entry.path, entry.sizeBytes);
    }
    this.model.rewoundTo(sizes);
    this.model.answered(askedMs);
    this.around.journal.count('checks', 'rewinds');
    await this.readCounter();
  }
}
