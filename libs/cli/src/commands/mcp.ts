import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { checkoutRoot } from '@offshoot/assets';
import type { Command } from 'commander';
import type { serve } from '../mcp/main';
import { interruption } from '../signals';
import { upIfNeeded } from './stack';

export function addMcpCommand(program: Command): void {
  program
    .command('mcp')
    .description(
      'serve sandboxes to an agent, as MCP tools on stdio; starts a local stack if need be',
    )
    .action(async () => {
      const bundle = pathToFileURL(join(checkoutRoot(), 'dist/mcp.js')).href;
      const mcp = (await import(bundle)) as { serve: typeof serve };
      await mcp.serve({
        version: program.version() ?? '',
        prepare: upIfNeeded,
        signal: interruption(),
      });
    });
}
