import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { Client } from '@modelcontextprotocol/sdk/client/index.js';
import { StdioClientTransport } from '@modelcontextprotocol/sdk/client/stdio.js';
import type { CallToolResult } from '@modelcontextprotocol/sdk/types.js';
import { checkoutRoot } from '@offshoot/assets';
import { TIMEOUT_SCALE, type Stack } from '@offshoot/testing';

/** It only catches a hang. */
export const PATIENCE_MS = 600_000 * TIMEOUT_SCALE;

/** Runs a program of examples/ as its first lines say to. A failure throws. */
export function runExample(stack: Stack, name: string, ...words: string[]) {
  const loader = name.endsWith('.ts') ? ['--import', 'tsx'] : [];
  const options = { cwd: checkoutRoot(), env: { ...stack.env, ...stack.variables } };
  return promisify(execFile)(
    process.execPath,
    [...loader, join('examples', name), ...words],
    options,
  );
}

/** Starts `offshoot mcp` in this environment, under the official client. */
export async function startMcp(env: NodeJS.ProcessEnv) {
  const client = new Client({ name: 'test', version: '1' });
  const args = [join(checkoutRoot(), 'bin/offshoot.js'), 'mcp'];
  await client.connect(
    new StdioClientTransport({
      command: process.execPath,
      args,
      env: env as Record<string, string>,
    }),
    { timeout: PATIENCE_MS },
  );

  async function call(name: string, input: Record<string, unknown> = {}, signal?: AbortSignal) {
    const options = { signal, timeout: PATIENCE_MS };
    const { content, isError = false } = (await client.callTool(
      { name, arguments: input },
      undefined,
      options,
    )) as CallToolResult;
    const text = content.flatMap((each) => (each.type === 'text' ? each.text : [])).join('\n');
    return { isError, text, images: content.filter((each) => each.type === 'image') };
  }
  /** The text of a call that must succeed. */
  async function ask(name: string, input?: Record<string, unknown>): Promise<string> {
    const { isError, text } = await call(name, input);
    if (isError) throw new Error(`${name} failed: ${text}`);
    return text;
  }
  return { client, call, ask, [Symbol.asyncDispose]: () => client.close() };
}
