import { randomUUID } from 'node:crypto';
import { expect } from 'vitest';
import { waitFor, type Stack } from '@offshoot/testing';

/**
 * A process with a secret in its memory and a deleted file open, which answers a line with both
 * and with a count of the lines so far; and a file that has not been synced.
 */
export async function startWitness(stack: Stack, id: string) {
  const call: Stack['client']['call'] = (...args) => stack.client.call(...args);
  const secret = randomUUID();
  const script = `echo unsynced >~/unsynced; exec 3>/tmp/gone 4</tmp/gone; rm /tmp/gone
    read -r secret; echo open >&3; echo ready
    while read -r word; do echo "$secret $((++n)) $word $(cat /proc/$$/fd/4)"; done`;
  const { commandId } = await call('command.start', {
    id,
    script,
    openStdin: true,
    stdin: `${secret}\n`,
  });
  const lastLine = async (id: string, pattern: RegExp) =>
    waitFor(async () => {
      const { stdout } = await call('command.read', { id, commandId });
      const line = Buffer.from(stdout.data, 'base64').toString().trim().split('\n').at(-1) ?? '';
      return pattern.test(line) && line;
    });
  await lastLine(id, /ready/);
  return async (id: string, count: number) => {
    const word = randomUUID();
    await call('command.write', { id, commandId, data: `${word}\n` });
    expect(await lastLine(id, new RegExp(word))).toBe(`${secret} ${count} ${word} open`);
    expect(atob((await call('file.read', { id, path: '~/unsynced' })).data)).toBe('unsynced\n');
  };
}
