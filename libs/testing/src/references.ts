import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { Ajv, type ErrorObject } from 'ajv';
import { Ajv2020 } from 'ajv/dist/2020';

const OPTIONS = { strict: false, validateFormats: false };
const judges = { openapi: new Ajv2020(OPTIONS), asyncapi: new Ajv(OPTIONS) };

/** Where `value` departs from the schema `id` of a reference in docs/. */
export function referenceErrors(
  name: keyof typeof judges,
  id: string,
  value: unknown,
): ErrorObject[] {
  const judge = judges[name];
  if (!judge.getSchema(name)) {
    const text = readFileSync(join(checkoutRoot(), 'docs', `${name}.json`), 'utf8');
    judge.addSchema({ components: (JSON.parse(text) as { components: object }).components }, name);
  }
  judge.validate(`${name}#/components/schemas/${id}`, value);
  return judge.errors ?? [];
}
