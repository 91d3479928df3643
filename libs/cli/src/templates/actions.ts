import { mkdtemp, rm } from 'node:fs/promises';
import { createReadStream, existsSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { api, parseRequest } from '@offshoot/contracts';
import { packContext } from '@offshoot/dockerfile';
import { hasCode, type Client, type RequestOf } from '@offshoot/sdk';
import { openClient } from '../client';
import { EXIT_FAILURE } from '../exit-codes';
import { sizesOf, type Pairs, type SizeFlags } from '../flags';
import { printResult, type JsonFlag } from '../output';
import { Attendant, type Start } from './attendant';
import { readImageList } from './image-list';
import { Preparation } from './prepare';
import { authsFor, findTemplate, pullRequest } from './sources';

export { obtainTemplate } from './sources';

interface JobFlags extends JsonFlag, SizeFlags {
  detach?: boolean;
}

interface MakeFlags extends JobFlags {
  start?: string | false;
  ready?: string;
  readyTimeout?: number;
}

interface BuildFlags extends MakeFlags {
  name: string;
  file?: string;
  tag?: string[];
  buildArg?: Pairs;
  target?: string;
  cache: boolean;
  stepTimeout?: number;
}

function templateOptions(flags: MakeFlags) {
  const { start, ready, readyTimeout: readyTimeoutMs } = flags;
  if (readyTimeoutMs !== undefined && ready === undefined) {
    throw new Error('--ready-timeout goes with --ready');
  }
  return { ...sizesOf(flags), start: start === false ? null : start, ready, readyTimeoutMs };
}

/** Runs the job that `plan` gets ready, and prints what it made, or with --detach the job. */
async function make(flags: JobFlags, plan: (attendant: Attendant) => Promise<Start>) {
  const made = await Attendant.during(await openClient(), async (attendant) => {
    const start = await plan(attendant);
    return flags.detach ? attendant.start(start) : attendant.make(start);
  });
  printResult(flags, made, [made.id]);
}

export function pull(source: string, flags: MakeFlags & { name?: string; boot?: boolean }) {
  const options = { ...templateOptions(flags), name: flags.name, boot: flags.boot };
  // A bad flag is refused before anything is uploaded.
  parseRequest(api['template.pull'].request, { ...options, image: 'any' });
  return make(flags, async (attendant) => {
    const request = await pullRequest(attendant, source, options);
    return (call) => attendant.client.call('template.pull', request, call);
  });
}

export function build(dir: string, flags: BuildFlags) {
  const { name, tag: tags, buildArg: args, target, stepTimeout: stepTimeoutMs } = flags;
  const options = { ...templateOptions(flags), name, tags, args, target, stepTimeoutMs };
  parseRequest(api['template.build'].request, { ...options, dockerfile: '' });
  return make(flags, async (attendant) => {
    const { dockerfile, dockerignore, digest, registries } = await sendContext(
      attendant,
      dir,
      flags,
    );
    const request: RequestOf<'template.build'> = {
      ...options,
      dockerfile,
      dockerignore,
      context: digest,
      noCache: !flags.cache,
      auths: await authsFor(attendant, registries),
    };
    return (call) => attendant.client.call('template.build', request, call);
  });
}

async function sendContext(attendant: Attendant, dir: string, flags: BuildFlags) {
  const scratch = await mkdtemp(join(tmpdir(), 'offshoot-context-'));
  try {
    const out = join(scratch, 'context.tar');
    const packing = { id: 'pack', label: `pack ${dir}`, doneBytes: 0, totalBytes: null };
    attendant.display.bars('upload', [{ ...packing, state: 'running' }]);
    const context = await attendant.interruptible(
      packContext(dir, { dockerfile: flags.file, args: flags.buildArg, target: flags.target, out }),
    );
    await attendant.upload(`upload ${dir}`, [{ ...context, open: () => createReadStream(out) }]);
    return context;
  } finally {
    await rm(scratch, { recursive: true, force: true, maxRetries: 3 });
  }
}

/** Shows the progress that a create would make in silence. */
export async function assemble(client: Client, name: string, flags: SizeFlags): Promise<void> {
  const request = { images: [name], ...sizesOf(flags) };
  await Attendant.during(client, (attendant) =>
    attendant.run((options) => client.call('template.prepare', request, options)),
  ).catch((error: unknown) => {
    // A key that may start no job can still create.
    if (!hasCode(error, 'permission_denied')) throw error;
  });
}

/** The images that a file lists. Where there is no such file, the word may name a template. */
async function imagesOf(file: string): Promise<string[]> {
  const mayBeName = !existsSync(file) && /^[a-z0-9][a-z0-9-]*$/.test(file);
  const isName = mayBeName && (await findTemplate(await openClient(), file)) !== null;
  return isName ? [file] : readImageList(file);
}

export async function prepare(
  file: string,
  flags: JobFlags & { boot: boolean; concurrency?: number },
) {
  const options = { ...sizesOf(flags), boot: flags.boot, concurrency: flags.concurrency };
  parseRequest(api['template.prepare'].request, { ...options, images: ['any'] });
  const images = await imagesOf(file);
  const { jobs, reports } = await Attendant.during(await openClient(), async (attendant) => {
    const preparation = new Preparation(attendant, images, options);
    const jobs = await (flags.detach ? preparation.detach() : preparation.run());
    return { jobs, reports: preparation.results };
  });
  const ids =
    jobs?.map(({ id }) => id) ??
    reports.flatMap((each) => (each.error ? [] : (each.templateId ?? [])));
  printResult(flags, jobs ?? reports, ids);
  if (reports.some(({ error }) => error)) process.exitCode = EXIT_FAILURE;
}
