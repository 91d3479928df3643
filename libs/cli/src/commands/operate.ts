import type { Command } from 'commander';
import { call, callAndPrint } from '../calls';
import { EXIT_FAILURE } from '../exit-codes';
import { jsonFlag } from '../flags';
import { note, printResult, table, type JsonFlag } from '../output';

async function listNodes(flags: JsonFlag) {
  const { nodes } = await call('node.list', {});
  const header = [
    'ID',
    'STATE',
    'PID',
    'VMM',
    'ACCELERATOR',
    'FRONT END',
    'SANDBOXES',
    'FREE MIB',
    'LOAD',
    'DISK MIB',
    'UPLOADS',
  ];
  const rows = nodes.map(({ id, state, pid, vmm, ...node }) => [
    id,
    state,
    pid,
    `${vmm.name} ${vmm.version}`,
    vmm.accelerator,
    node.frontEnd,
    node.sandboxes,
    node.memoryAvailableMib,
    node.load.toFixed(2),
    node.diskAvailableMib,
    node.pendingUploads,
  ]);
  printResult(flags, nodes, table([header, ...rows]));
}

/** Succeeds only if the node can now be stopped at no cost. */
async function drainNode(id: string, flags: JsonFlag) {
  const result = await call('node.drain', { id });
  const { moved, stayed, uploaded } = result;
  printResult(
    flags,
    result,
    moved.map((each) => `${each.id} ${each.nodeId}`),
  );
  for (const each of stayed) note(`${each.id} could not be moved: ${each.reason}`);
  if (!uploaded) note(`node ${id} has not uploaded all its snapshots yet; drain it again to wait`);
  if (stayed.length > 0 || !uploaded) process.exitCode = EXIT_FAILURE;
}

const changeNode = (name: 'node.undrain' | 'node.remove') => (id: string, flags: JsonFlag) =>
  callAndPrint(flags, name, { id });

export function addOperateCommands(program: Command): void {
  const node = program.command('node').description('list, drain and remove nodes');
  node.command('ls').description('list nodes').addOption(jsonFlag()).action(listNodes);
  node
    .command('drain <ID>')
    .description("move a node's running sandboxes away, and start no more there")
    .addOption(jsonFlag())
    .action(drainNode);
  node
    .command('undrain <ID>')
    .description('let a drained node take sandboxes again')
    .addOption(jsonFlag())
    .action(changeNode('node.undrain'));
  node
    .command('rm <ID>')
    .description('forget a node that is down')
    .addOption(jsonFlag())
    .action(changeNode('node.remove'));
}
