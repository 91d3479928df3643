import { createHash, timingSafeEqual } from 'node:crypto';
import { OffshootError } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { LRUCache } from 'lru-cache';
import pLimit from 'p-limit';
import { inRedis } from '../access/places';
import type { Principal } from '../access/principal';
import { grantOf } from '../access/tokens';
import type { E2bParts } from './parts';

const PAGE = 500;
const RECHECK_MS = 600_000;
const MAX_WAITING_SEARCHES = 64;
const RECENT_KEPT = 64;

export const envdSubject = (id: string) => ['envd', id];

/** What a signed URL says. */
export interface Signed {
  path: string;
  operation: 'read' | 'write';
  username: string;
  expiration: string | undefined;
  signature: string;
}

function signs(token: string, { path, operation, username, expiration, signature }: Signed) {
  const text = [path, operation, username, token, expiration ?? []].flat().join(':');
  const digest = createHash('sha256').update(text).digest('base64').replace(/=+$/, '');
  const [ours, theirs] = [Buffer.from(`v1_${digest}`), Buffer.from(signature)];
  return ours.length === theirs.length && timingSafeEqual(ours, theirs);
}

/**
 * The tokens for a sandbox's commands and files. A signed URL names no sandbox, so Redis lists what
 * each token was made from, as `ID KEY EXPIRY`, by when to check that the sandbox is still there.
 */
export class EnvdTokens {
  private readonly searches = pLimit(1);
  private readonly recent = new LRUCache<string, true>({ max: RECENT_KEPT });

  constructor(private readonly parts: Pick<E2bParts, 'tokens' | 'redis' | 'gate'>) {}

  /** One key always gets the same token for a sandbox. */
  async issue(id: string, principal: Principal): Promise<string> {
    const { keyId, expiresMs } = grantOf(principal, Infinity);
    const entry = `${id} ${keyId} ${expiresMs}`;
    await viaRedis(this.parts.redis.zadd(inRedis.envdTokens, Date.now() + RECHECK_MS, entry));
    return this.open(entry).token;
  }

  /** Anybody can ask, so searches take turns, and few may wait. */
  async signerOf(signed: Signed): Promise<{ id: string; token: string } | undefined> {
    const among = (entries: string[]) => entries.find((e) => signs(this.open(e).token, signed));
    const search = async () => {
      for (let start = 0; ; start += PAGE / 2) {
        // Pages overlap, since entries come and go meanwhile.
        const page = await viaRedis(
          this.parts.redis.zrevrange(inRedis.envdTokens, start, start + PAGE - 1),
        );
        const found = among(page);
        if (found !== undefined || page.length < PAGE) return found;
      }
    };
    let entry = among([...this.recent.keys()]);
    if (entry === undefined && this.searches.pendingCount >= MAX_WAITING_SEARCHES) {
      throw new OffshootError('limit_exceeded', 'too many signed URLs are being looked up');
    }
    entry ??= await this.searches(search);
    if (entry === undefined) return undefined;
    this.recent.set(entry, true);
    return this.open(entry);
  }

  /** Replicas may do so at once. */
  readonly sweep = async (): Promise<void> => {
    const { redis, gate } = this.parts;
    for (let due = PAGE; due === PAGE;) {
      const entries = await viaRedis(
        redis.zrangebyscore(inRedis.envdTokens, 0, Date.now(), 'LIMIT', 0, PAGE),
      );
      due = entries.length;
      await pLimit(8).map(entries, async (entry) => {
        const state = (await gate.find(this.open(entry).id))?.sandbox.state ?? 'deleted';
        if (state === 'deleted') await viaRedis(redis.zrem(inRedis.envdTokens, entry));
        else await viaRedis(redis.zadd(inRedis.envdTokens, Date.now() + RECHECK_MS, entry));
      });
    }
  };

  private open(entry: string) {
    const [id = '', keyId = '', expires] = entry.split(' ');
    const token = this.parts.tokens.sign(envdSubject(id), { keyId, expiresMs: Number(expires) });
    return { id, token };
  }
}
