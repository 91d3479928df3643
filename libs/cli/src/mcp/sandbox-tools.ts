import { api } from '@offshoot/contracts';
import type { Sandbox } from '@offshoot/sdk';
import { json, listing, said } from './content';
import { sandboxTool, tool } from './tool';

const create = api['sandbox.create'].request.shape;
const list = api['sandbox.list'].request.shape;

function summary({ id, state, template, labels, parentId, deadline, cause }: Sandbox) {
  const rest = Object.entries({ parentId, deadline, cause }).filter(([, value]) => value !== null);
  return { sandboxId: id, state, template, labels, ...Object.fromEntries(rest) };
}

export const sandboxTools = {
  create_sandbox: tool({
    description:
      'Start a Linux sandbox, and return its id. The first use of a template may take minutes.',
    effect: 'adds',
    input: {
      template: create.template
        .default('base')
        .describe(
          '"base" is Debian with Python and git. "interpreter" is for run_code, and "desktop" for screenshot, mouse and keyboard. ' +
            'Or a name from list_templates, or a container image such as "node:22".',
        ),
      vcpus: create.vcpus,
      memoryMib: create.memoryMib,
      diskMib: create.diskMib,
      env: create.env.describe('Variables for every command'),
      labels: create.labels,
      timeoutMs: create.timeoutMs.describe('How long it runs until onTimeout; null for ever'),
      onTimeout: create.onTimeout,
      network: create.network.describe('What it may reach. By default, the internet.'),
      secrets: create.secrets.describe(
        "Names of the project's secrets, which it can use and cannot read",
      ),
      volumes: create.volumes,
    },
    run: async (offshoot, input, signal) =>
      json(summary((await offshoot.sandbox.create({ ...input, signal })).info)),
  }),
  list_sandboxes: tool({
    description: 'List the sandboxes, oldest first.',
    effect: 'reads',
    input: { state: list.state, labels: list.labels, after: list.after },
    run: (offshoot, input, signal) =>
      listing(async (limit) => {
        const { sandboxes, next } = await offshoot.sandbox.list({ ...input, limit, signal });
        return { items: sandboxes.map(summary), next };
      }),
  }),
  delete_sandbox: sandboxTool({
    description: 'Delete a sandbox and all that is in it.',
    effect: 'changes',
    input: {},
    run: async (sandbox, _, signal) => json(summary(await sandbox.delete({ signal }))),
  }),
  pause_sandbox: sandboxTool({
    description: 'Stop a sandbox until resume_sandbox. Its processes, memory and files are kept.',
    effect: 'adds',
    input: {},
    run: async (sandbox, _, signal) => json(summary(await sandbox.pause({ signal }))),
  }),
  resume_sandbox: sandboxTool({
    description: 'Continue a paused sandbox where it stopped.',
    effect: 'adds',
    input: {},
    run: async (sandbox, _, signal) => json(summary(await sandbox.resume({ signal }))),
  }),
  fork_sandbox: sandboxTool({
    description:
      'Make running copies of a sandbox, each with its processes, memory and files. The original is unchanged.',
    effect: 'adds',
    input: { count: api['sandbox.fork'].request.shape.count },
    run: async (sandbox, input, signal) =>
      json({ sandboxIds: (await sandbox.fork({ ...input, signal })).map(({ id }) => id) }),
  }),
  snapshot_sandbox: sandboxTool({
    description: 'Save a sandbox as it is now, as a template for create_sandbox.',
    effect: 'adds',
    input: { name: api['sandbox.snapshot'].request.shape.name },
    run: async (sandbox, input, signal) =>
      json({ template: (await sandbox.snapshot({ ...input, signal })).name }),
  }),
  list_templates: tool({
    description: 'List what a sandbox can be made from.',
    effect: 'reads',
    input: { after: api['template.list'].request.shape.after },
    run: (offshoot, input, signal) =>
      listing(async (limit) => {
        const { templates, next } = await offshoot.template.list({ ...input, limit, signal });
        return { items: templates.map(({ name, kind }) => ({ name, kind })), next };
      }),
  }),
  port_url: sandboxTool({
    description:
      "Get a link to a web server in a sandbox, for the user's browser. It holds a token, and lasts a day.",
    effect: 'adds',
    input: { port: api['port.url'].request.shape.port },
    run: async (sandbox, input, signal) =>
      said((await sandbox.port.url({ ...input, signal })).link),
  }),
};
