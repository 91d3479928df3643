// The coding agents, as docs/reference/agents.md runs them. The model services are in the test's namespaces.
import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, describe, expect, test } from 'vitest';
import { checkoutRoot } from '@offshoot/assets';
import { networkObstacle } from '@offshoot/network';
import { Namespace, startStack, type Stack } from '@offshoot/testing';
import { PATIENCE_MS } from '../clients/programs';
import { AT, Internet } from '../network/internet';
import { modelServices } from './model-services';

const AGENTS = [
  { template: 'claude', secret: 'anthropic', ask: 'claude --print' },
  { template: 'codex', secret: 'openai', ask: 'codex exec --skip-git-repo-check' },
  { template: 'opencode', secret: 'anthropic', ask: 'opencode run' },
  { template: 'pi', secret: 'anthropic', ask: 'pi --print' },
];
const [KEY, ANSWER] = [`sk-${randomUUID()}`, `answer-${randomUUID()}`];
const patiently = { timeoutMs: PATIENCE_MS };
const read = (path: string) => readFileSync(join(checkoutRoot(), path), 'utf8');

const obstacle = Namespace.obstacle() ?? (await networkObstacle());
if (obstacle) console.log(`The agents' use of secrets is not tested: ${obstacle}`);

let stack: Stack;
let internet: Internet | undefined;

beforeAll(async () => {
  if (obstacle) return void (stack = await startStack());
  internet = await Internet.start(modelServices(KEY, ANSWER));
  stack = await startStack({
    namespace: internet.host,
    env: {
      OFFSHOOT_NETWORK: 'on',
      OFFSHOOT_DNS_SERVERS: AT.dns,
      NODE_EXTRA_CA_CERTS: internet.certPath,
      ANTHROPIC_API_KEY: KEY,
      OPENAI_API_KEY: KEY,
    },
  });
  const lines = read('docs/reference/agents.md').matchAll(
    /^npx offshoot (secret set (anthropic|openai) .*)/gm,
  );
  for (const [, words = ''] of lines) await stack.cli(...words.split(' '));
});
afterEach(() => stack.deleteAll());
afterAll(async () => {
  await stack?.stop();
  internet?.close();
});

describe.each(AGENTS)('$template', ({ template, secret, ask }) => {
  test('starts with egress off, beside git and Node', async () => {
    const id = await stack.create({ template, network: { mode: 'off' } });
    const pinned = /@(\d+\.\d+\.\d+)/.exec(read(`deploy/templates/${template}/customize.sh`))![1];
    expect(await stack.sh(id, `${template} --version 2>&1`, patiently)).toContain(pinned);
    expect(await stack.sh(id, 'git --version; node -v', patiently)).toMatch(/^git .*\nv24\./);
  });

  test.skipIf(obstacle)(
    'gets an answer from its model, with a key that it never holds',
    async () => {
      const network = { mode: 'allowlist' as const, allow: [`api.${secret}.com`] };
      const id = await stack.create({ template, secrets: [secret], network });
      expect(await stack.sh(id, `${ask} 'Say hello'`, patiently)).toContain(ANSWER);
      expect(await stack.sh(id, 'env')).not.toContain(KEY);
    },
  );
});
