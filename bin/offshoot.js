#!/usr/bin/env node
import { existsSync } from 'node:fs';

const cli = new URL('../dist/cli.js', import.meta.url);
if (existsSync(cli)) {
  await import(cli.href);
} else {
  process.stderr.write('offshoot: this checkout is not built yet: run `npm run setup`\n');
  process.exitCode = 125;
}
