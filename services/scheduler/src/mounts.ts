import { OffshootError, type Sandbox, type Volume } from '@offshoot/contracts';
import { viaRedis } from '@offshoot/redis';
import { keys } from './keys';
import type { Scripts } from './scripts';

/** Longer than a deletion takes. A replica that dies in one holds the volume up for no more. */
const DELETION_MS = 150_000;

/** The first volume that a new sandbox cannot have, as `<name> <why> <holder>`. */
export const CLASH = `
local function clash(claims)
  for _, claim in ipairs(claims) do
    if redis.call('EXISTS', claim.deleting) == 1 then return claim.name .. ' deleting' end
    local writer = redis.call('SRANDMEMBER', claim.writers)
    if writer then return claim.name .. ' writes ' .. writer end
    local reader = claim.writes and redis.call('SRANDMEMBER', claim.readers)
    if reader then return claim.name .. ' reads ' .. reader end
  end
end`;

const claimOf = (project: string, name: string, writes: boolean) => ({
  name,
  writes,
  deleting: keys.mounts(project, name, 'deleting'),
  writers: keys.mounts(project, name, 'write'),
  readers: keys.mounts(project, name, 'read'),
});

/** A copy claims nothing. */
export function claimsOf({ project, volumes }: Sandbox) {
  const claims = volumes
    .filter(({ mode }) => mode !== 'copy')
    .map(({ name, mode }) => claimOf(project, name, mode === 'write'));
  return claims.length > 0 ? claims : undefined;
}

export function inUse(clash: string): OffshootError {
  const [name, why, holder] = clash.split(' ');
  if (why === 'deleting')
    return new OffshootError('unavailable', `volume ${name} is being deleted`);
  const message = `volume ${name} is in use: sandbox ${holder} ${why} it, until that is deleted`;
  return new OffshootError('wrong_state', message);
}

/** Who has each volume: one writer, or many readers. A sandbox takes its claims in the write of its record. */
export class Mounts {
  constructor(private readonly scripts: Scripts) {}

  async holders(project: string, name: string): Promise<Pick<Volume, 'writerId' | 'readers'>> {
    const { redis } = this.scripts;
    const claim = claimOf(project, name, true);
    const [writerId, readers] = await viaRedis(
      Promise.all([redis.srandmember(claim.writers), redis.scard(claim.readers)]),
    );
    return { writerId, readers };
  }

  /** Runs `work` if nobody has the volume, and lets nobody take it meanwhile. */
  async whileUnused<T>(project: string, name: string, work: () => Promise<T>): Promise<T> {
    const claim = claimOf(project, name, true);
    const source = `${CLASH}
      redis.call('DEL', input.deleting)
      local found = clash({ input })
      if not found then redis.call('SET', input.deleting, 1, 'PX', ${DELETION_MS}) end
      return found`;
    const clash = await this.scripts.run<string | null>(source, claim);
    if (clash) throw inUse(clash);
    // If this fails, the mark expires.
    return work().finally(() => this.scripts.redis.del(claim.deleting).catch(() => undefined));
  }
}
