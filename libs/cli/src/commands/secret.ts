import type { Command } from 'commander';
import { call, callAndPrint } from '../calls';
import { jsonFlag, list } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

const MAX_INPUT_BYTES = 64 * 1024;

interface SetFlags extends JsonFlag {
  host: string[];
  header?: string;
  format?: string;
  httpsOnly?: boolean;
  fromEnv?: string;
}

/** Never an argument, which other users and the shell's history would see. */
async function valueOf({ fromEnv }: SetFlags): Promise<string> {
  if (fromEnv !== undefined) {
    const value = process.env[fromEnv];
    if (value === undefined) throw new Error(`--from-env: ${fromEnv} is not set`);
    return value;
  }
  if (process.stdin.isTTY) throw new Error('pipe the value in, or name a variable with --from-env');
  let bytes = Buffer.alloc(0);
  for await (const piece of process.stdin) {
    bytes = Buffer.concat([bytes, piece as Buffer]);
    if (bytes.length > MAX_INPUT_BYTES) throw new Error('the input is too long for a secret');
  }
  // The decoder drops a byte order mark, and the API the space around the value.
  return new TextDecoder(bytes[0] === 0xff && bytes[1] === 0xfe ? 'utf-16le' : 'utf-8').decode(
    bytes,
  );
}

async function set(name: string, flags: SetFlags) {
  const { host: hosts, header, format, httpsOnly } = flags;
  const request = { name, value: await valueOf(flags), hosts, header, format, httpsOnly };
  await callAndPrint(flags, 'secret.set', request, () => [name]);
}

async function listSecrets(flags: JsonFlag) {
  const { secrets } = await call('secret.list', {});
  const rows = secrets.map(({ name, hosts, header, format, httpsOnly, updatedAt }) => [
    name,
    hosts.join(',') || 'any that a header rule names',
    `${header}: ${format}`,
    httpsOnly ? 'https' : 'http,https',
    updatedAt,
  ]);
  printResult(flags, secrets, table([['NAME', 'HOSTS', 'HEADER', 'OVER', 'UPDATED'], ...rows]));
}

export function addSecretCommands(program: Command): void {
  const secret = program.command('secret').description('keep credentials that no guest ever holds');
  secret
    .command('set <NAME>')
    .description('store the value on stdin, or replace it')
    .requiredOption('--host <HOST>', 'a name or *.DOMAIN that it is sent to; repeatable', list)
    .option('--header <NAME>', 'the header that carries it (default: Authorization)')
    .option(
      '--format <TEXT>',
      'its value (default: "Bearer {secret}" for Authorization, else "{secret}")',
    )
    .option('--https-only', 'never add it to plain HTTP')
    .option('--from-env <VARIABLE>', 'take the value from this variable')
    .addOption(jsonFlag())
    .action(set);
  secret
    .command('ls')
    .description('list secrets, without their values')
    .addOption(jsonFlag())
    .action(listSecrets);
  secret
    .command('rm <NAME>')
    .description('delete a secret; running sandboxes lose its use')
    .addOption(jsonFlag())
    .action((name: string, flags: JsonFlag) => callAndPrint(flags, 'secret.delete', { name }));
}
