import { parseArgs } from 'node:util';
import { KvmHostTimeout, runInKvmHost, type KvmHostOptions } from './kvm-host';

const USAGE = 'usage: run.ts [--env NAME=VALUE]... [--share PATH]... [--timeout SECONDS] -- CMD...';
const MAX_TIMEOUT_SECONDS = 86_400;

function parseCommandLine(): KvmHostOptions {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      env: { type: 'string', multiple: true, default: [] },
      share: { type: 'string', multiple: true },
      timeout: { type: 'string', default: '1800' },
    },
  });
  if (positionals.length === 0) throw new Error(`no command was given\n${USAGE}`);
  const seconds = Number(values.timeout);
  if (!(seconds > 0 && seconds <= MAX_TIMEOUT_SECONDS)) {
    throw new Error(`--timeout takes seconds, up to ${MAX_TIMEOUT_SECONDS}: ${values.timeout}`);
  }
  const env: Record<string, string> = {};
  for (const setting of values.env) {
    const [, name, value = ''] = /^(\w+)=(.*)$/s.exec(setting) ?? [];
    if (!name) throw new Error(`--env takes NAME=VALUE: ${setting}`);
    env[name] = value;
  }
  return { argv: positionals, env, share: values.share, timeoutMs: seconds * 1000 };
}

try {
  process.exitCode = await runInKvmHost(parseCommandLine());
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = error instanceof KvmHostTimeout ? 124 : 125;
}
