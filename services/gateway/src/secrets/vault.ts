import { OffshootError, secretInfo, type SecretInfo } from '@offshoot/contracts';
import { viaRedis, type Redis } from '@offshoot/redis';
import { Sealing } from '@offshoot/service';
import * as z from 'zod';
import { APPEND, lineOf } from '../access/audit';
import { inRedis } from '../access/places';
import { runScript } from '../access/script';

const MAX_SECRETS = 200;

/** A stored format. `sealed` is the value, as `Sealing` gives it. */
const storedSecret = secretInfo.extend({ version: z.literal(1), sealed: z.base64() });
export type StoredSecret = z.infer<typeof storedSecret>;

const SET = `${APPEND}
local found = redis.call('HGET', input.key, input.name)
if found == input.json then return 1 end
if not found and redis.call('HLEN', input.key) >= ${MAX_SECRETS} then return 0 end
redis.call('HSET', input.key, input.name, input.json)
audit(input.line)
return 1`;

const DELETE = `${APPEND}
if redis.call('HDEL', input.key, input.name) == 1 then audit(input.line) end`;

/** The seal covers where a secret may go, so that whoever can write to Redis cannot send it elsewhere. */
const boundTo = (project: string, { name, hosts, header, format, httpsOnly }: SecretInfo) =>
  JSON.stringify([project, name, hosts, header, format, httpsOnly]);

/** Each project's secrets, in Redis, under a key that only the gateway has. */
export class Vault {
  private readonly sealing: Sealing;

  constructor(
    private readonly redis: Redis,
    secretsKey: string,
  ) {
    this.sealing = new Sealing(secretsKey, 'offshoot vault 1');
  }

  async set(project: string, info: SecretInfo, value: string, keyId: string): Promise<void> {
    const sealed = this.sealing.seal(value, boundTo(project, info));
    const { name, hosts } = info;
    const deed = { project, keyId, operation: 'secret.set', target: name, detail: hosts.join(' ') };
    const saved = await runScript<number>(this.redis, SET, {
      key: inRedis.secretsOf(project),
      name,
      line: lineOf({ ...deed, kind: 'admin' }),
      json: JSON.stringify({ version: 1, ...info, sealed }),
    });
    if (!saved)
      throw new OffshootError('too_large', `a project has at most ${MAX_SECRETS} secrets`);
  }

  /** Those of `names` that exist, or else all. */
  async find(project: string, names?: string[]): Promise<StoredSecret[]> {
    const key = inRedis.secretsOf(project);
    if (names?.length === 0) return [];
    const found = await viaRedis(names ? this.redis.hmget(key, ...names) : this.redis.hvals(key));
    return found.flatMap((json) => (json === null ? [] : storedSecret.parse(JSON.parse(json))));
  }

  async delete(project: string, name: string, keyId: string): Promise<void> {
    const line = lineOf({
      project,
      kind: 'admin',
      keyId,
      operation: 'secret.delete',
      target: name,
    });
    await runScript(this.redis, DELETE, { key: inRedis.secretsOf(project), name, line });
  }

  open(project: string, secret: StoredSecret): string {
    const value = this.sealing.open(secret.sealed, boundTo(project, secret));
    if (value !== undefined) return value;
    const why = 'it is damaged, or OFFSHOOT_SECRETS_KEY has changed';
    throw new OffshootError(
      'corrupt',
      `secret ${secret.name} cannot be read: ${why}; set it again`,
    );
  }
}
