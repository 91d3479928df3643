import { labels, noSuch, OffshootError, type SecretInfo } from '@offshoot/contracts';
import * as z from 'zod';
import { paging, type Asked, type Routes } from './route';

const ID_PREFIX = 'sec_';

const content = { value: z.string(), metadata: labels.optional() };

const infoOf = ({ name, revision, labels, createdAt, updatedAt }: SecretInfo) => ({
  secretID: ID_PREFIX + name,
  name,
  currentVersion: revision,
  metadata: labels,
  createdAt: createdAt ?? updatedAt,
  updatedAt,
  randomizedPlaceholder: false,
  placeholder: `\${e2b.secrets.${name}}`,
});

const find = async ({ call }: Asked, name: string) =>
  (await call('secret.list', {})).secrets.find((each) => each.name === name);

/** By its id or its name. */
async function get(asked: Asked): Promise<SecretInfo> {
  const name = asked.id.toLowerCase().replace(new RegExp(`^${ID_PREFIX}`), '');
  const found = await find(asked, name);
  if (found) return found;
  throw noSuch('secret', asked.id);
}

export const secretRoutes: Routes = {
  async 'POST /secrets'(asked) {
    const { name, value, metadata } = await asked.body(
      z.strictObject({
        name: z
          .string()
          .toLowerCase()
          .regex(/^[\w-]+$/, 'must be letters, digits, "_" or "-"')
          .refine((text) => !text.startsWith(ID_PREFIX), `cannot start with "${ID_PREFIX}"`),
        ...content,
        randomizedPlaceholder: z.literal(false, 'true is not supported').optional(),
      }),
    );
    if (await find(asked, name)) {
      throw new OffshootError('already_exists', `there is already a secret "${name}"`);
    }
    return [
      201,
      infoOf(await asked.call('secret.set', { name, value, anyHost: true, labels: metadata })),
    ];
  },

  /** One that is bound to hosts stays so. */
  async 'POST /secrets/:id'(asked) {
    const { value, metadata } = await asked.body(z.strictObject(content));
    const { name, hosts, header, format, httpsOnly, labels } = await get(asked);
    const updated = await asked.call('secret.set', {
      name,
      value,
      header,
      format,
      httpsOnly,
      labels: metadata ?? labels,
      ...(hosts.length > 0 ? { hosts } : { anyHost: true }),
    });
    return [200, infoOf(updated)];
  },

  async 'GET /secrets'({ call, query }) {
    const { limit, nextToken = '' } = query(paging);
    const rest = (await call('secret.list', {})).secrets.filter(({ name }) => name > nextToken);
    const page = rest.slice(0, limit);
    return [200, page.map(infoOf), rest.length > limit ? page.at(-1)?.name : null];
  },

  'GET /secrets/:id': async (asked) => [200, infoOf(await get(asked))],

  async 'DELETE /secrets/:id'(asked) {
    await asked.call('secret.delete', { name: (await get(asked)).name });
    return [204];
  },
};
