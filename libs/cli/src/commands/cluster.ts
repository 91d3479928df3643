import { initCluster, type ClusterOptions } from '@offshoot/cluster-config';
import type { Command } from 'commander';
import { jsonFlag, list } from '../flags';
import { note, printResult, type JsonFlag } from '../output';

type Lists = Partial<Record<'node' | 'removeNode' | 'host' | 'client' | 'removeClient', string[]>>;

async function init(dir: string, flags: ClusterOptions & Lists & JsonFlag): Promise<void> {
  const { node: nodes, removeNode: removeNodes, host: hosts, client: clients } = flags;
  const lists = { nodes, removeNodes, hosts, clients, removeClients: flags.removeClient };
  const summary = await initCluster(dir, { ...flags, ...lists });
  printResult(flags, summary, summary.changed);
  if (summary.changed.length === 0) note(`${summary.dir} is up to date`);
  if (!summary.parties.some((name) => name.startsWith('vm-host'))) {
    note('the cluster has no nodes yet: run this again with --node ID=HOST');
  }
}

export function addClusterCommands(program: Command): void {
  program
    .command('cluster')
    .description('configure a cluster of real hosts')
    .command('init <DIR>')
    .description('write or update its secrets, certificates and configuration; list what changed')
    .option('--node <ID[=HOST]>', 'add a node, reached at HOST (default: its id)', list)
    .option('--remove-node <ID>', "delete a node's folder and NATS user", list)
    .option('--host <HOST>', 'add a name or address of a machine that runs other services', list)
    .option('--client <PROJECT>', "add a NATS user that hears this project's events", list)
    .option('--remove-client <PROJECT>', "delete a project's folder and NATS user", list)
    .option('--nats <HOST[:PORT]>', 'the NATS server, or three or more (default: nats:4222)', list)
    .option('--redis <HOST[:PORT]>', 'the Redis server (default: redis:6379)')
    .option('--gateway <HOST[:PORT]>', 'where clients reach the API (default: gateway:7700)')
    .option(
      '--proxy <DOMAIN[:PORT]>',
      "where clients reach guests' ports (default: none; port 7710)",
    )
    .option('--listen <ADDRESS>', 'the address that all listen on (default: 0.0.0.0)')
    .option('--prefix <PATH>', 'where the folders will be installed (default: /etc/offshoot)')
    .option('--kubernetes <NAMESPACE>', 'also write the Secrets of deploy/kubernetes')
    .option('--tls', 'TLS on every link (the default)')
    .option('--no-tls', 'plain text on every link')
    .addOption(jsonFlag())
    .action(init);
}
