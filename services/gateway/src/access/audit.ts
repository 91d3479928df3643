import {
  AUDIT_KINDS,
  auditEntry,
  type AuditEntry,
  type AuditKind,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import { KeyedQueue } from '@offshoot/service';
import { counter } from '@offshoot/telemetry';
import * as z from 'zod';
import { inRedis } from './places';
import { runScript } from './script';

/** Of each kind, so that a flood of commands or denials cannot push out a change of keys. */
const ENTRIES_KEPT = 100_000;
const KEPT_MS = 90 * 24 * 3600_000;
const MAX_WAITING = 50_000;
const BATCH = 500;
const MAX_TEXT_LENGTH = 200;

/** A stored format. */
const storedEntry = auditEntry.extend({ version: z.literal(1) });

/** Defines `audit(line)`. A project's entries take ids from one series, which orders them across kinds. */
export const APPEND = `
local function audit(line)
  local ms, n = unpack(redis.call('HMGET', line.series, 'ms', 'n'))
  ms, n = tonumber(ms) or 0, (tonumber(n) or 0) + 1
  if now > ms then ms, n = now, 0 end
  redis.call('HSET', line.series, 'ms', string.format('%d', ms), 'n', n)
  redis.call('XADD', line.stream, 'MAXLEN', '~', ${ENTRIES_KEPT}, string.format('%d-%d', ms, n), 'entry', line.json)
  redis.call('XTRIM', line.stream, 'MINID', '~', string.format('%d', now - ${KEPT_MS}))
  redis.call('PEXPIRE', line.stream, ${KEPT_MS})
  redis.call('PEXPIRE', line.series, ${KEPT_MS})
end`;

export interface Deed {
  project: string;
  kind: AuditKind;
  keyId: string | null;
  operation: string;
  target?: string | null;
  outcome?: string;
  detail?: string | null;
}

const short = (text: string | null | undefined) =>
  text?.slice(0, MAX_TEXT_LENGTH).replace(/\p{Surrogate}/gu, '\uFFFD') ?? null;

const entryOf = ({ kind, keyId, operation, outcome = 'ok', ...deed }: Deed): AuditEntry => ({
  at: new Date().toISOString(),
  kind,
  keyId,
  operation,
  outcome,
  target: short(deed.target),
  detail: short(deed.detail),
  count: 1,
});

/** The argument of `audit`, for a script that enters its own change. */
export const lineOf = (deed: Deed, entry = entryOf(deed)) => ({
  series: inRedis.audit(deed.project, 'series'),
  stream: inRedis.audit(deed.project, deed.kind),
  json: JSON.stringify({ version: 1, ...entry }),
});

const dropped = counter('offshoot.audit.dropped', 'Audit entries that found no room to wait in');

const newestFirst = (a: string, b: string) => {
  const [[aMs = 0, aN = 0], [bMs = 0, bN = 0]] = [a, b].map((id) => id.split('-').map(Number)) as [
    number[],
    number[],
  ];
  return bMs - aMs || bN - aN;
};

/** Who changed what, and who was refused. Entries are written in batches, so no request waits for one. */
export class Audit {
  private readonly waiting: { deed: Deed; entry: AuditEntry }[] = [];
  /** The waiting denials that a like one may join. */
  private readonly denials = new Map<string, AuditEntry>();
  private readonly turns = new KeyedQueue();

  constructor(private readonly redis: Redis) {}

  add(deed: Deed): void {
    const { project, kind, keyId, operation, outcome, target } = deed;
    const likeness = JSON.stringify([project, keyId, operation, outcome, short(target)]);
    const like = kind === 'denial' && this.denials.get(likeness);
    if (like) return void like.count++;
    if (this.waiting.length >= MAX_WAITING) return dropped.add(1);
    const entry = entryOf(deed);
    this.waiting.push({ deed, entry });
    if (kind === 'denial') this.denials.set(likeness, entry);
  }

  /** Writes what waits now. After a failure it waits on. */
  flush(): Promise<void> {
    return this.turns.run('flush', async () => {
      for (let left = this.waiting.length; left > 0; left -= BATCH) {
        this.denials.clear();
        const lines = this.waiting.slice(0, BATCH).map(({ deed, entry }) => lineOf(deed, entry));
        const source = `${APPEND} for _, line in ipairs(input.lines) do audit(line) end`;
        await runScript(this.redis, source, { lines });
        this.waiting.splice(0, lines.length);
      }
    });
  }

  async list(
    project: string,
    { kind, limit, after }: ParsedRequestOf<'audit.list'>,
  ): Promise<ResultOf<'audit.list'>> {
    await this.flush();
    const [from, to] = [after === undefined ? '+' : `(${after}`, Date.now() - KEPT_MS];
    const pages = (kind ? [kind] : AUDIT_KINDS).map((each) =>
      this.redis.xrevrange(inRedis.audit(project, each), from, to, 'COUNT', limit + 1),
    );
    const found = (await viaRedis(Promise.all(pages))).flat().sort(([a], [b]) => newestFirst(a, b));
    const page = found.slice(0, limit);
    return {
      entries: page.map(([, [, json = '']]) =>
        auditEntry.parse(storedEntry.parse(JSON.parse(json))),
      ),
      next: found.length > limit ? (page.at(-1)?.[0] ?? null) : null,
    };
  }
}
