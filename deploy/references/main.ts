// `npm run references` writes the API's machine-readable references from the contracts.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { format, resolveConfig } from 'prettier';
import { asyncApi } from './asyncapi';
import { openApi } from './openapi';

for (const [name, document] of Object.entries({ openapi: openApi(), asyncapi: asyncApi() })) {
  const filepath = join(checkoutRoot(), 'docs', `${name}.json`);
  const options = { ...(await resolveConfig(filepath)), filepath };
  writeFileSync(filepath, await format(JSON.stringify(document), options));
}
