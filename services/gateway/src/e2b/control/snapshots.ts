import { hasCode, randomId, type Template } from '@offshoot/contracts';
import * as z from 'zod';
import type { Call } from '../parts';
import { ourName } from '../wire';
import { paging, type Routes } from './route';
import { templatesAfter } from './templates';

const newName = () => `snapshot-${randomId()}`;

const infoOf = ({ name }: Template) => ({
  snapshotID: `${name}:default`,
  names: [`${name}:default`],
});

/** E2B moves a name to the new snapshot. The old one goes only once the sandbox's state is safe. */
async function replace(call: Call, id: string, name: string): Promise<Template> {
  const spare = await call('sandbox.snapshot', { id, name: newName() });
  await call('template.delete', { name });
  const made = await call('sandbox.snapshot', { id, name });
  await call('template.delete', { name: spare.name });
  return made;
}

export const snapshotRoutes: Routes = {
  async 'POST /sandboxes/:id/snapshots'({ call, id, body }) {
    const { name } = await body(
      z.strictObject({
        name: z.string().transform(ourName).default(newName),
        memory: z.literal(true, 'false is not supported: a snapshot has the memory').optional(),
      }),
    );
    try {
      return [201, infoOf(await call('sandbox.snapshot', { id, name }))];
    } catch (error) {
      if (!hasCode(error, 'already_exists')) throw error;
      if ((await call('template.get', { name })).kind !== 'snapshot') throw error;
      return [201, infoOf(await replace(call, id, name))];
    }
  },

  async 'GET /snapshots'({ call, query }) {
    const text = z.string().optional();
    const { sandboxID, name, limit, nextToken } = query({ sandboxID: text, name: text, ...paging });
    const page: Template[] = [];
    for await (const each of templatesAfter(call, nextToken)) {
      const isWanted =
        each.kind === 'snapshot' &&
        each.sandboxId === (sandboxID ?? each.sandboxId) &&
        each.name === ourName(name ?? each.name);
      if (isWanted && page.length === limit) return [200, page.map(infoOf), page.at(-1)?.name];
      if (isWanted) page.push(each);
    }
    return [200, page.map(infoOf)];
  },
};
