import type { RequestOf } from '@offshoot/sdk';
import { InvalidArgumentError, Option, type Command } from 'commander';
import { allOf, callAndPrint, openOffshoot } from '../calls';
import { jsonFlag, wholeNumber } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

export type Mounts = NonNullable<RequestOf<'sandbox.create'>['volumes']>;

const MODES = { write: 'write', rw: 'write', read: 'read', ro: 'read', copy: 'copy' } as const;

function mounts(text: string, earlier: Mounts = []): Mounts {
  const [, name, path, mode = 'write'] =
    /^([^:]+):(\/[^:]*)(?::(write|rw|read|ro|copy))?$/.exec(text) ?? [];
  if (name && path) return [...earlier, { name, path, mode: MODES[mode as keyof typeof MODES] }];
  throw new InvalidArgumentError('It must be like data:/data, data:/data:read or data:/data:copy.');
}

export const volumeFlag = () =>
  new Option(
    '--volume <NAME:PATH[:MODE]>',
    'mount a volume to write, read or copy; repeatable',
  ).argParser(mounts);

function source(text: string) {
  const [, sandboxId, volume] = /^([^:]+):([^:]+)$/.exec(text) ?? [];
  if (sandboxId && volume) return { sandboxId, volume };
  throw new InvalidArgumentError("It must be a sandbox's id, a colon, and one of its volumes.");
}

async function create(
  name: string,
  flags: JsonFlag & { size?: number; from?: ReturnType<typeof source> },
) {
  const request = { name, sizeMib: flags.size, from: flags.from };
  await callAndPrint(flags, 'volume.create', request, () => [name]);
}

async function listVolumes(flags: JsonFlag) {
  const volumes = await allOf((await openOffshoot()).volume.list());
  const rows = volumes.map(({ name, sizeMib, sizeBytes, writerId, readers, savedAt }) => [
    name,
    sizeMib,
    (sizeBytes / 2 ** 20).toFixed(1),
    writerId,
    readers,
    savedAt,
  ]);
  printResult(
    flags,
    volumes,
    table([['NAME', 'MIB', 'STORED MIB', 'WRITER', 'READERS', 'SAVED'], ...rows]),
  );
}

export function addVolumeCommands(program: Command): void {
  const volume = program.command('volume').description('keep files beyond any sandbox');
  volume
    .command('create <NAME>')
    .description('make a volume')
    .option('--size <MIB>', 'the most that it holds (default: 8192)', wholeNumber(64, 1024 * 1024))
    .option(
      '--from <ID:VOLUME>',
      "fill it with what a sandbox has in a volume, such as a fork's copy",
      source,
    )
    .addOption(jsonFlag())
    .action(create);
  volume.command('ls').description('list volumes').addOption(jsonFlag()).action(listVolumes);
  volume
    .command('rm <NAME>')
    .description('delete a volume that no sandbox reads or writes')
    .addOption(jsonFlag())
    .action((name: string, flags: JsonFlag) => callAndPrint(flags, 'volume.delete', { name }));
}
