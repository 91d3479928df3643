import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { Offshoot } from '@offshoot/sdk';
import type { Stack } from '@offshoot/testing';
import { PATIENCE_MS, runExample, startMcp } from './programs';

const isPng = (bytes: Buffer) => bytes.toString('latin1', 1, 4) === 'PNG';

/**
 * The clients' tests that need `interpreter`. The file that has booted it calls this, and lends
 * a sandbox that has drawn a chart already, since the first is slow under emulation.
 */
export function describeClients(lent: () => { stack: Stack; id: string }): void {
  describe('our clients', () => {
    const sandboxOf = () => Offshoot.from(lent().stack.client).sandbox.attach(lent().id);

    test('the SDK runs code, interrupts it, and manages contexts', async () => {
      const sandbox = sandboxOf();
      const code = 'import os; mine = 1; print(os.environ["A"]); {"a": 2}';
      expect(await sandbox.runCode(code, { env: { A: 'é' } })).toMatchObject({
        stdout: 'é\n',
        text: "{'a': 2}",
        error: null,
        results: [{ isMain: true, json: { a: 2 } }],
      });
      for await (const { type } of sandbox.streamCode(
        'import time; print(flush=True); time.sleep(1e6)',
      )) {
        if (type === 'stdout') break;
      }
      expect((await sandbox.runCode('mine / 0')).error?.name).toBe('ZeroDivisionError');

      const context = await sandbox.context.create({ language: 'bash', cwd: '/tmp' });
      expect(await sandbox.context.list()).toContainEqual(context);
      expect((await sandbox.runCode('a=1; pwd', { context })).stdout).toBe('/tmp\n');
      await sandbox.context.restart(context);
      expect((await sandbox.runCode('echo "[$a]"', { context })).stdout).toBe('[]\n');
      await sandbox.context.delete(context);
      await expect(sandbox.runCode('', { context })).rejects.toMatchObject({ code: 'not_found' });
    });

    test('the MCP server returns a chart as an image, and a traceback as an error', async () => {
      await using mcp = await startMcp(lent().stack.env);
      const code = 'import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show(); 1 / 0';
      const { isError, text, images } = await mcp.call('run_code', {
        sandboxId: lent().id,
        code,
        timeoutMs: PATIENCE_MS,
      });
      expect(images.map(({ data }) => isPng(Buffer.from(data, 'base64')))).toEqual([true]);
      expect([isError, text]).toEqual([true, expect.stringContaining('ZeroDivisionError')]);
    });

    test('the example of data analysis writes a chart', async () => {
      const { stack } = lent();
      const path = join(stack.home, 'chart.png');
      expect((await runExample(stack, 'chart.ts', path)).stdout).toContain(
        "{'north': 440, 'south': 335}",
      );
      expect(isPng(await readFile(path))).toBe(true);
    });
  });
}
