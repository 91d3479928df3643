// `npm run references` writes the API's machine-readable references from the contracts, and adds to the baseline.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { format, resolveConfig } from 'prettier';
import { asyncApi } from './asyncapi';
import { breaksOf } from './breaks';
import { openApi } from './openapi';
import { BASELINE, currentSurface, readBaseline, textOf } from './surface';

const surface = currentSurface();
const breaks = breaksOf(readBaseline(), surface);
if (breaks.length > 0) {
  console.error(
    ['This would break programs that were written against a release:', ...breaks].join('\n  '),
  );
  process.exit(1);
}
writeFileSync(BASELINE, textOf(surface));

for (const [name, document] of Object.entries({ openapi: openApi(), asyncapi: asyncApi() })) {
  const filepath = join(checkoutRoot(), 'docs', `${name}.json`);
  const options = { ...(await resolveConfig(filepath)), filepath };
  writeFileSync(filepath, await format(JSON.stringify(document), options));
}
