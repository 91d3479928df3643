import { job as jobSchema } from '@offshoot/contracts';
import type { Job, JobEvent } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { allOf, call, callAndPrint, openOffshoot } from '../calls';
import { openClient } from '../client';
import { jsonFlag } from '../flags';
import { printResult, table, type JsonFlag } from '../output';
import { Display } from '../progress/display';
import { interruption } from '../signals';
import { reportLine, showEvent, throwIfFailed } from '../templates/attendant';

const imagesText = ({ images }: Job) =>
  images && `${images.succeeded} ready, ${images.failed} failed, of ${images.total}`;

async function list(flags: JsonFlag & { state?: Job['state']; quiet?: boolean }) {
  const jobs = await allOf((await openOffshoot()).job.list({ state: flags.state }));
  const header = ['ID', 'KIND', 'STATE', 'CREATED', 'OF', 'IMAGES'];
  const rows = jobs.map((j) => [j.id, j.kind, j.state, j.createdAt, j.description, imagesText(j)]);
  printResult(flags, jobs, flags.quiet ? jobs.map(({ id }) => id) : table([header, ...rows]));
}

async function inspect(id: string, flags: JsonFlag) {
  const job = await call('job.get', { id });
  const template = job.template?.id ?? null;
  const error = job.error && `${job.error.message} (${job.error.code})`;
  printResult(
    flags,
    job,
    table(Object.entries({ ...job, template, images: imagesText(job), error })),
  );
}

/** The log is this command's result, so it goes to stdout. */
async function logs(id: string, flags: JsonFlag & { follow?: boolean }) {
  const client = await openClient();
  const display = flags.json ? undefined : new Display(process.stdout);
  const events: JobEvent[] = [];
  let job: Job | undefined;
  try {
    for await (const event of client.followJob(
      { id, wait: flags.follow ?? false },
      { signal: interruption() },
    )) {
      if (event.type === 'progress') ({ job } = event);
      else if (flags.json && event.type !== 'end') events.push(event);
      if (event.type === 'report') display?.line(reportLine(event.report));
      if (display && (flags.follow || event.type !== 'progress')) showEvent(display, event);
    }
  } finally {
    display?.close();
  }
  printResult(flags, { job, events }, []);
  if (flags.follow && job) throwIfFailed(job);
}

export function addJobCommands(program: Command): void {
  const job = program
    .command('job')
    .description('list, follow and cancel pulls, builds and prepares');
  job
    .command('ls')
    .description('list jobs, newest first')
    .addOption(
      new Option('--state <STATE>', 'only those in this state').choices(
        jobSchema.shape.state.options,
      ),
    )
    .addOption(new Option('-q, --quiet', 'print only ids').conflicts('json'))
    .addOption(jsonFlag())
    .action(list);
  job.command('inspect <ID>').description('show a job').addOption(jsonFlag()).action(inspect);
  job
    .command('logs <ID>')
    .description("print a job's log and reports")
    .option('-f, --follow', 'go on until it ends, and exit with 1 unless it succeeds')
    .addOption(jsonFlag())
    .action(logs);
  job
    .command('cancel <ID>')
    .description('stop a job')
    .addOption(jsonFlag())
    .action((id: string, flags: JsonFlag) => callAndPrint(flags, 'job.cancel', { id }));
}
