import { Option, type Command } from 'commander';
import { allOf, call, callAndPrint, openOffshoot } from '../calls';
import { jsonFlag, seconds } from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';

interface LinkFlags extends JsonFlag {
  /** In milliseconds. */
  expires?: number;
}

const expiresFlag = () =>
  new Option('--expires <S>', 'seconds for which the link works (default: 3600)').argParser(
    seconds,
  );

async function create(source: string, flags: LinkFlags & { name?: string; user?: string }) {
  const [, id, path] = /^([^:/]+):(.+)$/s.exec(source) ?? [];
  if (!id || !path) throw new Error('give what to export as ID:PATH');
  const request = { id, path, name: flags.name, user: flags.user, expiresInMs: flags.expires };
  const made = await call('artifact.create', request);
  printResult(flags, made, [made.id]);
  if (!flags.json)
    note(`${made.name} has ${made.sizeBytes} bytes and the SHA-256 ${made.sha256}: ${made.url}`);
}

async function link(id: string, flags: LinkFlags) {
  await callAndPrint(flags, 'artifact.link', { id, expiresInMs: flags.expires }, ({ url }) => [
    url,
  ]);
}

async function listArtifacts(flags: JsonFlag) {
  const artifacts = await allOf((await openOffshoot()).artifact.list());
  const rows = artifacts.map((of) => [
    of.id,
    of.name,
    of.sizeBytes,
    of.sandboxId,
    of.createdAt,
    of.sha256,
  ]);
  printResult(
    flags,
    artifacts,
    table([['ID', 'NAME', 'BYTES', 'SANDBOX', 'CREATED', 'SHA-256'], ...rows]),
  );
}

export function addArtifactCommands(program: Command): void {
  const artifact = program
    .command('artifact')
    .description('export results, and share them by link');
  artifact
    .command('create <ID:PATH>')
    .description("export a sandbox's file, or a tar of its folder, and print the artifact's id")
    .option('--name <NAME>', 'the name of its download')
    .option('--user <U>', 'the guest user whose home relative paths start at')
    .addOption(expiresFlag())
    .addOption(jsonFlag())
    .action(create);
  artifact
    .command('link <ID>')
    .description('print a link that needs no key')
    .addOption(expiresFlag())
    .addOption(jsonFlag())
    .action(link);
  artifact.command('ls').description('list artifacts').addOption(jsonFlag()).action(listArtifacts);
  artifact
    .command('rm <ID>')
    .description('delete an artifact')
    .addOption(jsonFlag())
    .action((id: string, flags: JsonFlag) => callAndPrint(flags, 'artifact.delete', { id }));
}
