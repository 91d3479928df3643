// A job that pauses for approval. It costs no CPU or memory while it waits, and outlasts a restart.
//   eval "$(npx offshoot env)"
//   ticket=$(npx tsx examples/approval.ts start)
//   npx offshoot down && npx offshoot up --detach
//   npx tsx examples/approval.ts approve "$ticket"
import { Offshoot } from '@offshoot/sdk';

// The plan is nowhere but in this process's memory.
const JOB = `
plan="delete $RANDOM stale rows"
echo "May I $plan?"
read -r approver
echo "Approved by $approver: $plan."
`;

async function start(offshoot: Offshoot) {
  const sandbox = await offshoot.sandbox.create({ template: 'base' });
  const job = await sandbox.spawn(JOB, { openStdin: true });
  for await (const event of job) {
    if (event.type !== 'output') continue;
    process.stderr.write(event.data);
    if (event.data.includes('?')) break;
  }
  await sandbox.pause();
  console.log(`${sandbox.id}/${job.commandId}`);
}

async function approve(offshoot: Offshoot, ticket: string) {
  const [id = '', commandId = ''] = ticket.split('/');
  const sandbox = offshoot.sandbox.attach(id);
  await sandbox.resume();
  const job = sandbox.attach(commandId);
  await job.write('the operator\n');
  process.stdout.write((await job.wait()).stdout);
  await sandbox.delete();
}

const [step, ticket] = process.argv.slice(2);
await using offshoot = await Offshoot.connect();
if (step === 'start') await start(offshoot);
else if (step === 'approve' && ticket) await approve(offshoot, ticket);
else throw new Error('usage: approval.ts start | approve TICKET');
