// Offshoot from a plain NATS client, with no SDK.
//   eval "$(npx offshoot env)" && node examples/nats-client.js
import { connect, headers } from 'nats';

const { env } = process;
const nats = await connect({
  servers: env.OFFSHOOT_NATS_URL,
  user: env.OFFSHOOT_NATS_USER,
  pass: env.OFFSHOOT_NATS_PASSWORD,
  inboxPrefix: env.OFFSHOOT_NATS_INBOX,
});

async function call(operation, request) {
  const options = { headers: headers(), timeout: 600_000 };
  options.headers.set('Authorization', `Bearer ${env.OFFSHOOT_API_KEY}`);
  const message = await nats.request(`offshoot.v1.${operation}`, JSON.stringify(request), options);
  const reply = message.json();
  if (!reply.ok) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply.result;
}

const ids = [];
try {
  const { id } = await call('sandbox.create', { template: 'base' });
  ids.push(id);
  await call('file.write', { id, path: 'note', data: 'written before the fork' });
  const [copy] = (await call('sandbox.fork', { id, count: 1 })).sandboxes;
  ids.push(copy.id);
  const { stdout } = await call('sandbox.exec', { id: copy.id, argv: ['cat', 'note'] });
  console.log(`The copy reads: ${stdout}`);
} finally {
  await Promise.all(ids.map((id) => call('sandbox.delete', { id })));
  await nats.close();
}
