import { MAX_PREPARE_CONCURRENCY } from '@offshoot/contracts';
import type { Client, Template } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { allOf, call, callAndPrint, openOffshoot } from '../calls';
import {
  addSizeFlags,
  jsonFlag,
  pairs,
  repeated,
  seconds,
  wholeNumber,
  type SizeFlags,
} from '../flags';
import { printResult, sizeText, table, type JsonFlag } from '../output';

/** Loaded when needed, so that other commands do not wait for tar and the Dockerfile parser. */
const actions = () => import('../templates/actions');
type Actions = Awaited<ReturnType<typeof actions>>;

/** What to create a sandbox from. An image that is new is pulled, and a recipe assembled, with progress. */
export async function templateFor(client: Client, text: string, flags: SizeFlags): Promise<string> {
  if (/[/:@]/.test(text)) return (await actions()).obtainTemplate(client, text, flags.disk);
  if (text === 'base') return text;
  // The create says what is wrong, and a key may be allowed to create and nothing else.
  const found = await client.call('template.get', { name: text }).catch(() => null);
  if (found?.assembled === false) await (await actions()).assemble(client, text, flags);
  return text;
}

function sourceOf({ name, source, createdAt, assembled }: Template): string | null {
  if (createdAt !== null) return source === name ? null : source;
  return assembled === false ? 'built in, assembled on first use' : 'built in';
}

async function list(flags: JsonFlag & { quiet?: boolean }) {
  const templates = await allOf((await openOffshoot()).template.list());
  const header = ['NAME', 'KIND', 'ID', 'CPUS', 'MIB', 'DISK MIB', 'SIZE', 'CREATED', 'SOURCE'];
  const rows = templates.map((t) => [
    t.name,
    t.kind,
    t.id,
    t.vcpus,
    t.memoryMib,
    t.diskMib,
    t.assembled === false ? null : sizeText(t.sizeBytes),
    t.createdAt,
    sourceOf(t),
  ]);
  const lines = flags.quiet ? templates.map(({ name }) => name) : table([header, ...rows]);
  printResult(flags, templates, lines);
}

async function inspect(name: string, flags: JsonFlag) {
  const template = await call('template.get', { name });
  const { labels, ports, assembled, ...rest } = template;
  const rows = [
    ...Object.entries({ ...rest, ports: ports.join(',') || null }),
    ...(assembled === undefined ? [] : [['assembled', assembled ? 'yes' : 'no']]),
    ...Object.entries(labels).map(([label, value]) => ['label', `${label}=${value}`]),
  ];
  printResult(flags, template, table(rows));
}

const addJobFlags = (command: Command) =>
  addSizeFlags(command)
    .option('--detach', "print the job's id and leave it running; see `offshoot job`")
    .addOption(jsonFlag());

const addMakeFlags = (command: Command) =>
  addJobFlags(
    command
      .option('--start <CMD>', 'shell text that is left running in every sandbox')
      .option('--no-start', "start nothing, not even a Dockerfile's ENTRYPOINT and CMD")
      .option('--ready <CMD>', 'shell text that must exit with 0 before the snapshot is taken')
      .option('--ready-timeout <S>', 'how long --ready is tried (default: 60)', seconds),
  );

export function addTemplateCommands(program: Command): void {
  const template = program.command('template').description('pull, build and manage templates');
  addMakeFlags(
    template
      .command('pull <REF>')
      .description('import a registry reference, oci:DIR or docker-archive:FILE, and print its id')
      .option('--name <N>', "the template's name (default: the reference)")
      .option('--boot', 'boot it now, so that the first create is quick'),
  ).action(async (ref: string, flags: Parameters<Actions['pull']>[1]) =>
    (await actions()).pull(ref, flags),
  );
  addMakeFlags(
    template
      .command('build <DIR>')
      .description('build a template from a Dockerfile, and print its id')
      .requiredOption('--name <N>', "the template's name, perhaps with :TAG")
      .option('-f, --file <FILE>', 'the Dockerfile (default: DIR/Dockerfile)')
      .option('--tag <TAG>', 'another tag for the name; repeatable', repeated)
      .option('--build-arg <NAME[=VALUE]>', 'set an ARG; repeatable', pairs(process.env))
      .option('--target <STAGE>', 'the stage to build (default: the last)')
      .option('--no-cache', 'run every step anew')
      .option('--step-timeout <S>', 'how long one step may take (default: 3600)', seconds),
  ).action(async (dir: string, flags: Parameters<Actions['build']>[1]) =>
    (await actions()).build(dir, flags),
  );
  addJobFlags(
    template
      .command('prepare <FILE>')
      .description(
        'import and boot every image in a list, one a line (- reads stdin), or one built-in template',
      )
      .option('--no-boot', 'only import them')
      .option(
        '--concurrency <N>',
        'how many at once (default: 4)',
        wholeNumber(1, MAX_PREPARE_CONCURRENCY),
      ),
  ).action(async (file: string, flags: Parameters<Actions['prepare']>[1]) =>
    (await actions()).prepare(file, flags),
  );
  template
    .command('ls')
    .description('list templates')
    .addOption(new Option('-q, --quiet', 'print only names').conflicts('json'))
    .addOption(jsonFlag())
    .action(list);
  template
    .command('inspect <NAME>')
    .description('show a template')
    .addOption(jsonFlag())
    .action(inspect);
  template
    .command('tag <NAME> <NEW_NAME>')
    .description('give an image another name or NAME:TAG, and print its id')
    .addOption(jsonFlag())
    .action((name: string, as: string, flags: JsonFlag) =>
      callAndPrint(flags, 'template.tag', { name, as }, ({ id }) => [id]),
    );
  template
    .command('rm <NAME>')
    .description('delete a name, or by id all names; sandboxes that came from it live on')
    .addOption(jsonFlag())
    .action((name: string, flags: JsonFlag) => callAndPrint(flags, 'template.delete', { name }));
}
