import type { Template } from '@offshoot/sdk';
import type { Command } from 'commander';
import { openClient } from '../client';
import { jsonFlag } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

async function listTemplates(flags: JsonFlag) {
  const client = await openClient();
  const templates: Template[] = [];
  let after: string | undefined;
  do {
    const page = await client.call('template.list', { after });
    templates.push(...page.templates);
    after = page.next ?? undefined;
  } while (after !== undefined);
  const header = ['NAME', 'KIND', 'ID', 'CPUS', 'MIB', 'CREATED'];
  const rows = templates.map((t) => [t.name, t.kind, t.id, t.vcpus, t.memoryMib, t.createdAt]);
  printResult(flags, templates, table([header, ...rows]));
}

async function listNodes(flags: JsonFlag) {
  const { nodes } = await (await openClient()).call('node.list', {});
  const header = ['ID', 'STATE', 'PID', 'VMM', 'ACCELERATOR', 'FRONT END', 'SANDBOXES', 'FREE MIB'];
  const rows = nodes.map(({ id, state, pid, vmm, frontEnd, sandboxes, memoryAvailableMib }) => [
    ...[id, state, pid, `${vmm.name} ${vmm.version}`, vmm.accelerator, frontEnd],
    ...[sandboxes, memoryAvailableMib],
  ]);
  printResult(flags, nodes, table([header, ...rows]));
}

export function addOperateCommands(program: Command): void {
  const template = program.command('template').description('list and delete templates');
  template.command('ls').description('list templates').addOption(jsonFlag()).action(listTemplates);
  template
    .command('rm <NAME>')
    .description('delete a snapshot; sandboxes that came from it live on')
    .addOption(jsonFlag())
    .action(async (name: string, flags: JsonFlag) => {
      printResult(flags, await (await openClient()).call('template.delete', { name }), []);
    });
  const node = program.command('node').description('list nodes');
  node.command('ls').description('list nodes').addOption(jsonFlag()).action(listNodes);
  program
    .command('usage')
    .description('show how long sandboxes have run')
    .option('--sandbox <ID>', 'only this one')
    .addOption(jsonFlag())
    .action(async (flags: JsonFlag & { sandbox?: string }) => {
      const usage = await (await openClient()).call('usage.get', { sandboxId: flags.sandbox });
      printResult(flags, usage, table(Object.entries(usage)));
    });
}
