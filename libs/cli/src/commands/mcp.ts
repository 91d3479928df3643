import type { Command } from 'commander';
import { interruption } from '../signals';
import { upIfNeeded } from './stack';

export function addMcpCommand(program: Command): void {
  program
    .command('mcp')
    .description(
      'serve sandboxes to an agent, as MCP tools on stdio; starts a local stack if need be',
    )
    .action(async () => {
      const mcp = await import('../mcp/serve');
      await mcp.serve({
        version: program.version() ?? '',
        prepare: upIfNeeded,
        signal: interruption(),
      });
    });
}
