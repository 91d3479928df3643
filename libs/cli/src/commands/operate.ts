import type { Command } from 'commander';
import { openClient } from '../client';
import { jsonFlag } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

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
