import type { ResultOf } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { openClient } from '../client';
import { jsonFlag, seconds } from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';
import { allOf } from '../pages';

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
  const made: ResultOf<'artifact.create'> = await (
    await openClient()
  ).call('artifact.create', request);
  printResult(flags, made, [made.id]);
  if (!flags.json)
    note(`${made.name} has ${made.sizeBytes} bytes and the SHA-256 ${made.sha256}: ${made.url}`);
}

async function link(id: string, flags: LinkFlags) {
  const linked = await (
    await openClient()
  ).call('artifact.link', { id, expiresInMs: flags.expires });
  printResult(flags, linked, [linked.url]);
}

async function listArtifacts(flags: JsonFlag) {
  const client = await openClient();
  const artifacts = await allOf(
    (after) => client.call('artifact.list', { after }),
    (page) => page.artifacts,
  );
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
    .action(async (id: string, flags: JsonFlag) =>
      printResult(flags, await (await openClient()).call('artifact.delete', { id }), []),
    );
}
