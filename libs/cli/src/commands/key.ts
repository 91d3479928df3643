import { SCOPES } from '@offshoot/contracts';
import type { ApiKey, Scope } from '@offshoot/sdk';
import { InvalidArgumentError, type Command } from 'commander';
import { allOf, call, callAndPrint, openOffshoot } from '../calls';
import { jsonFlag, list, projectFlag, seconds, type ProjectFlag } from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';

interface CreateFlags extends JsonFlag, ProjectFlag {
  scope?: Scope[];
  name?: string;
  sandbox?: string;
  /** In milliseconds. */
  expires?: number;
}

function scopes(text: string, earlier?: string[]): string[] {
  const all = list(text.toLowerCase(), earlier);
  if (all.every((each) => SCOPES.some((scope) => scope === each))) return all;
  throw new InvalidArgumentError(`The scopes are ${SCOPES.join(', ')}.`);
}

async function create(flags: CreateFlags) {
  const { project, name, scope, sandbox, expires } = flags;
  const request = { project, name, scopes: scope, sandboxId: sandbox, expiresInMs: expires };
  const key = await call('key.create', request);
  printResult(flags, key, [key.secret]);
  note(
    `key ${key.id} of project ${key.project} has ${key.scopes.join(', ')}; it is not shown again`,
  );
}

function stateOf({ revokedAt, expiresAt }: ApiKey): string {
  if (revokedAt) return 'revoked';
  return expiresAt && Date.parse(expiresAt) <= Date.now() ? 'expired' : 'active';
}

async function listKeys(flags: JsonFlag & ProjectFlag) {
  const offshoot = await openOffshoot();
  const keys = await allOf(offshoot.key.list({ project: flags.project, limit: 1000 }));
  const header = ['ID', 'NAME', 'ENDS IN', 'STATE', 'SCOPES', 'SANDBOX', 'EXPIRES', 'MADE BY'];
  const rows = keys.map((key) => [
    key.id,
    key.name,
    key.hint,
    stateOf(key),
    key.scopes.join(','),
    key.sandboxId,
    key.expiresAt,
    key.createdBy,
  ]);
  printResult(flags, keys, table([header, ...rows]));
}

export function addKeyCommands(program: Command): void {
  const key = program.command('key').description('make, list and revoke API keys');
  key
    .command('create')
    .description('make a key, and print its secret')
    .addOption(projectFlag())
    .option('--scope <S...>', `of ${SCOPES.join(', ')} (default: the first four)`, scopes)
    .option('--sandbox <ID>', 'reach this sandbox alone (default scope: exec)')
    .option('--expires <S>', 'seconds until it stops working', seconds)
    .option('--name <TEXT>', 'what it is for')
    .addOption(jsonFlag())
    .action(create);
  key
    .command('ls')
    .description("list a project's keys")
    .addOption(projectFlag())
    .addOption(jsonFlag())
    .action(listKeys);
  key
    .command('revoke <ID>')
    .description('stop a key from working, with its open streams and its port tokens')
    .addOption(jsonFlag())
    .action((id: string, flags: JsonFlag) => callAndPrint(flags, 'key.revoke', { id }));
}
