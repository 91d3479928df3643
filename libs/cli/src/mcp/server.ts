import { McpServer } from '@modelcontextprotocol/sdk/server/mcp.js';
import type { RequestHandlerExtra } from '@modelcontextprotocol/sdk/shared/protocol.js';
import type {
  CallToolResult,
  ServerNotification,
  ServerRequest,
} from '@modelcontextprotocol/sdk/types.js';
import { OffshootError, type Offshoot } from '@offshoot/sdk';
import * as z from 'zod';
import { codeTools } from './code-tools';
import { commandTools } from './command-tools';
import { clipped, text } from './content';
import { desktopTools } from './desktop-tools';
import { fileTools } from './file-tools';
import { sandboxTools } from './sandbox-tools';
import { HINTS, type Tool } from './tool';

const PROGRESS_EVERY_MS = 5000;
const TOOLS = { ...sandboxTools, ...commandTools, ...codeTools, ...fileTools, ...desktopTools };
const INSTRUCTIONS =
  'Each sandbox is a Linux microVM. Create one, work in it by its id, and delete it when you are done. ' +
  'Fork it to try several things from one state: processes, memory and files all come along.';

type Extra = RequestHandlerExtra<ServerRequest, ServerNotification>;

/** Lets a client that asked for progress know that a long call is alive. */
function reportProgress({ _meta, sendNotification }: Extra): NodeJS.Timeout | undefined {
  const progressToken = _meta?.progressToken;
  if (progressToken === undefined) return undefined;
  let progress = 0;
  return setInterval(() => {
    const params = { progressToken, progress: (progress += PROGRESS_EVERY_MS / 1000) };
    // A client that has gone ends the server by itself.
    sendNotification({ method: 'notifications/progress', params }).catch(() => undefined);
  }, PROGRESS_EVERY_MS);
}

function failure(error: unknown): CallToolResult {
  const code = error instanceof OffshootError ? ` (${error.code})` : '';
  const message = error instanceof Error ? error.message : String(error);
  return { isError: true, content: [text(`${clipped(message)}${code}`)] };
}

/** `idle` waits for the tools that are running now. */
export function createServer(version: string, open: () => Promise<Offshoot>) {
  const server = new McpServer({ name: 'offshoot', version }, { instructions: INSTRUCTIONS });
  const running = new Set<Promise<unknown>>();

  async function call(tool: Tool, input: Record<string, unknown>, extra: Extra) {
    const progress = reportProgress(extra);
    const work = open()
      .then((offshoot) => tool.run(offshoot, input, extra.signal))
      .catch(failure);
    running.add(work);
    const result = await work;
    running.delete(work);
    clearInterval(progress);
    return result;
  }

  for (const [name, tool] of Object.entries(TOOLS)) {
    const { description, input, effect } = tool;
    const config = { description, inputSchema: z.strictObject(input), annotations: HINTS[effect] };
    server.registerTool(name, config, (input, extra) => call(tool, input, extra));
  }
  return { server, idle: () => Promise.all(running) };
}
