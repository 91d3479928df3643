import { hash } from 'node:crypto';
import { noSuch, withoutTag, type Template } from '@offshoot/contracts';
import * as z from 'zod';
import { ifThere } from '../failures';
import type { Call } from '../parts';
import { ourName, ourTag } from '../wire';
import type { Routes } from './route';

const tags = z.array(z.string()).min(1).max(32);

/** The Python SDK insists that a build's id is a UUID. */
const buildIdOf = ({ id }: Template) =>
  hash('sha256', id).replace(/^(.{8})(.{4})(.{4})(.{4})(.{12}).*/, '$1-$2-$3-$4-$5');

/** In order of name. */
export async function* templatesAfter(call: Call, after?: string): AsyncGenerator<Template> {
  for (let next: string | null | undefined = after; next !== null;) {
    const page: { templates: Template[]; next: string | null } = await call('template.list', {
      after: next,
    });
    yield* page.templates;
    ({ next } = page);
  }
}

/** To E2B a template is a name, with all its tags. Throws if it has none. */
async function familyOf(call: Call, name: string): Promise<Template[]> {
  const untagged = await ifThere(call('template.get', { name }));
  const family = untagged ? [untagged] : [];
  for await (const each of templatesAfter(call, `${name}:`)) {
    if (!each.name.startsWith(`${name}:`)) break;
    family.push(each);
  }
  if (family.length > 0) return family;
  throw noSuch('template', name);
}

export const templateRoutes: Routes = {
  async 'GET /templates/aliases/:id'({ call, id }) {
    await familyOf(call, ourName(id));
    return [200, { templateID: withoutTag(id), public: false }];
  },

  async 'POST /templates/tags'({ call, body }) {
    const wanted = await body(z.strictObject({ target: z.string(), tags }));
    const found = await call('template.get', { name: ourName(wanted.target) });
    for (const tag of wanted.tags) {
      await call('template.tag', {
        name: found.name,
        as: `${withoutTag(found.name)}:${ourTag(tag)}`,
      });
    }
    return [201, { buildID: buildIdOf(found), tags: wanted.tags }];
  },

  async 'DELETE /templates/tags'({ call, body }) {
    const wanted = await body(z.strictObject({ name: z.string(), tags }));
    const names = [...new Set(wanted.tags)].map((tag) => `${wanted.name}:${ourTag(tag)}`);
    await Promise.all(names.map((name) => call('template.get', { name })));
    for (const name of names) await call('template.delete', { name });
    return [204];
  },

  async 'GET /templates/:id/tags'({ call, id }) {
    const listed = (await familyOf(call, id)).map((each) => ({
      tag: each.name.split(':')[1] ?? 'default',
      buildID: buildIdOf(each),
      createdAt: each.createdAt ?? new Date(0).toISOString(),
    }));
    return [200, listed];
  },

  /** A name with a tag, as a snapshot's id is, deletes that alone. */
  async 'DELETE /templates/:id'({ call, id }) {
    const names = id.includes(':')
      ? [ourName(id)]
      : (await familyOf(call, id)).map(({ name }) => name);
    for (const name of names) await call('template.delete', { name });
    return [204];
  },
};
