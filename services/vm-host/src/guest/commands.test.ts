import { expect, test } from 'vitest';
import { BlockdError } from '@offshoot/block-client';
import { DiskErrors } from '../machine/disk-errors';
import { commandOperations } from './commands';

function readFailedCommand(statsError: BlockdError) {
  const empty = { offset: 0, length: 0, total: 0 };
  const reply = { stdout: empty, stderr: empty, payload: Buffer.alloc(0), exit: { exitCode: 1 } };
  const fakeGuest: any = { call: () => Promise.resolve(reply) };
  const fakeBlockd = { stats: () => Promise.reject(statsError) };
  const diskErrors = new DiskErrors(fakeBlockd, ['export'], () => undefined);
  const request: any = { id: 's', commandId: 'c' };
  return commandOperations['command.read'](fakeGuest, request, {} as any, diskErrors);
}

test('a command that failed as blockd died has no result, unlike one whose disk was closed', async () => {
  await expect(readFailedCommand(new BlockdError('unavailable', 'gone'))).rejects.toMatchObject({
    code: 'closed',
  });
  expect(await readFailedCommand(new BlockdError('not_found', 'closed'))).toMatchObject({
    exit: { exitCode: 1 },
  });
});
