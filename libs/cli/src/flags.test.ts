import fc from 'fast-check';
import { expect, it } from 'vitest';
import { parsePorts } from './commands/transfer';
import { parseLocation } from './copy/location';
import { describeExit } from './exit-codes';
import { lifetime, lifetimeMs, pairs, seconds, wholeNumber } from './flags';

it('reads seconds', () => {
  expect(['2', '0.25', '.5'].map(seconds)).toEqual([2000, 250, 500]);
  expect(lifetimeMs(lifetime('none'))).toBeNull();
  for (const bad of ['', '0', '-1', '1e3', '0x10', '5s', 'Infinity', '99999999999']) {
    expect(() => seconds(bad), bad).toThrow('number of seconds');
  }
});

it('reads whole numbers and ports within their limits', () => {
  for (const bad of ['', '0', '4', '1.5', ' 1']) expect(() => wholeNumber(1, 3)(bad)).toThrow();
  expect(parsePorts('80')).toEqual({ local: 80, guest: 80 });
  expect(parsePorts('0:80')).toEqual({ local: 0, guest: 80 });
  for (const bad of ['', '0', '1:', ':1', '65536:1', 'host:1:2']) {
    expect(() => parsePorts(bad), bad).toThrow('LOCAL:PORT');
  }
});

it('collects pairs', () => {
  const parse = pairs({ SET: 'x' });
  expect(parse('SET', parse('B=', parse('A=1=2')))).toEqual({ A: '1=2', B: '', SET: 'x' });
  for (const bad of ['UNSET', '=x', 'toString']) expect(() => parse(bad)).toThrow('NAME=VALUE');
});

it('tells a sandbox from a local path with a colon', () => {
  expect(parseLocation('abc:/x:y')).toEqual({ id: 'abc', path: '/x:y' });
  expect(parseLocation('abc:')).toEqual({ id: 'abc', path: '.' });
  for (const path of ['./a:b', '/a:b', 'dir/a:b', '.a:b', ':a', '-']) {
    expect(parseLocation(path)).toEqual({ path });
  }
  const losesNothing = fc.property(fc.stringMatching(/^[a./:\n]*[a./\n]$/), (text) => {
    const { id, path } = parseLocation(text);
    return (id === undefined ? path : `${id}:${path}`) === text;
  });
  fc.assert(losesNothing, { seed: 1 });
});

it.each([
  [{ outcome: 'exited', exitCode: 3 }, 3],
  [{ outcome: 'signalled', signal: 'SIGTERM' }, 143],
  [{ outcome: 'signalled', signal: 'SIG40' }, 168],
  [{ outcome: 'signalled', signal: 'nonsense' }, 125],
  [{ outcome: 'timeout', signal: 'SIGKILL' }, 124],
  [{ outcome: 'out_of_memory', exitCode: 0 }, 137],
])('gives %j the code %i', (exit, code) => expect(describeExit(exit).code).toBe(code));
