import { setTimeout as sleep } from 'node:timers/promises';
import {
  commandIdOf,
  derivedId,
  MAX_PAGE_BYTES,
  OffshootError,
  schedulerCalls,
  type ExecResult,
  type Group,
  type MemberResult,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import { fingerprintOf } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import type { Context } from './dispatcher';
import { jsonBytes, lostResult, withOutputCut } from './exec-results';
import type { Kit } from './kit';

const MAX_STREAM_BYTES = 64 * 1024;
const RUNS_KEPT = 1000;
/** A run whose next page nobody asks for is forgotten. Its commands go on. */
const KEPT_MS = 300_000;

type Request = ParsedRequestOf<'group.exec'>;
type Command = Omit<Request, 'id' | 'waitMs' | 'after'>;

/** All that is remembered between pages, so that any gateway can serve the next. */
class Cursor {
  constructor(
    readonly runId: string,
    readonly beganMs: number,
    /** A bit for each member whose result has been given. */
    private given = 0n,
  ) {}

  static parse(text: string): Cursor {
    const [runId = '', beganMs, bits = ''] = text.split('.');
    const given = BigInt(`0x0${Buffer.from(bits, 'base64url').toString('hex')}`);
    return new Cursor(runId, Number(beganMs), given);
  }

  has = (index: number) => ((this.given >> BigInt(index)) & 1n) === 1n;
  add = (index: number) => void (this.given |= 1n << BigInt(index));

  toString(): string {
    const hex = this.given.toString(16);
    const bits = Buffer.from(hex.length % 2 ? `0${hex}` : hex, 'hex').toString('base64url');
    return `${this.runId}.${this.beganMs}.${bits}`;
  }
}

/** A member's command, as this gateway follows it. */
interface Attempt {
  ended: Promise<void>;
  result?: MemberResult;
}

/** Runs one command on all of a group's members. The guests keep the commands, so a page can be repeated. */
export class GroupExecs {
  private readonly runs = new LRUCache<
    string,
    { members: Group['members']; attempts: Map<number, Attempt> }
  >({
    max: RUNS_KEPT,
    ttl: KEPT_MS,
    ttlAutopurge: true,
    updateAgeOnGet: true,
  });

  constructor(private readonly kit: Pick<Kit, 'act' | 'bus'>) {}

  async page(request: Request, given: Context): Promise<ResultOf<'group.exec'>> {
    const { id, waitMs, after, ...command } = request;
    const cursor = after ? Cursor.parse(after) : new Cursor(given.operationId, Date.now());
    const context = { ...given, operationId: cursor.runId };
    const key = `${context.project} ${id} ${cursor.runId} ${fingerprintOf('', command)}`;
    const run = this.runs.get(key) ?? {
      members: (await this.kit.act(context, 'get', 'group.get', { id })).members,
      attempts: new Map<number, Attempt>(),
    };
    this.runs.set(key, run);

    const open: Attempt[] = [];
    for (const member of run.members) {
      const { index } = member;
      if (cursor.has(index)) run.attempts.delete(index);
      else {
        const sinceMs = after ? cursor.beganMs : undefined;
        const attempt = run.attempts.get(index) ?? this.attempt(member, command, context, sinceMs);
        run.attempts.set(index, attempt);
        open.push(attempt);
      }
    }
    const patience = new AbortController();
    const timeUp = sleep(waitMs, undefined, { signal: patience.signal }).catch(() => undefined);
    if (open.length > 0) await Promise.race([timeUp, ...open.map(({ ended }) => ended)]);
    patience.abort();

    const results: MemberResult[] = [];
    let bytes = 0;
    for (const result of open.flatMap((attempt) => attempt.result ?? [])) {
      if ((bytes += jsonBytes(result)) > MAX_PAGE_BYTES) break;
      results.push(result);
      cursor.add(result.index);
    }
    if (results.length < open.length) return { results, next: cursor.toString() };
    this.runs.delete(key);
    return { results, next: null };
  }

  private attempt(
    member: Group['members'][number],
    command: Command,
    context: Context,
    sinceMs?: number,
  ) {
    const { id, index, seed, replaced } = member;
    const ending = this.exec(id, command, context, sinceMs).then(
      (result) => ({ result: withOutputCut(result, MAX_STREAM_BYTES), error: null }),
      (error: unknown) => ({ result: null, error: OffshootError.from(error).toBody() }),
    );
    const attempt: Attempt = {
      ended: ending.then((end) => void (attempt.result = { id, index, seed, replaced, ...end })),
    };
    return attempt;
  }

  /** A member that has started over since `sinceMs` may have had the command, and must not run it twice. */
  private async exec(
    id: string,
    command: Command,
    context: Context,
    sinceMs?: number,
  ): Promise<ExecResult> {
    const { act, bus } = this.kit;
    if (sinceMs !== undefined) {
      const asked = { project: context.project, id, verify: false };
      const { rewoundMsAgo } = await bus.call(schedulerCalls.locate, asked);
      if (rewoundMsAgo !== null && rewoundMsAgo < Date.now() - sinceMs) {
        const commandId = commandIdOf({ operationId: derivedId(context.operationId, id) });
        return { commandId, ...lostResult('it was taken back to an earlier state') };
      }
    }
    return act(context, id, 'sandbox.exec', { ...command, id });
  }
}
