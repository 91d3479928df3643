import { expect, test } from 'vitest';
import { breaksOf } from './breaks';
import { currentSurface, readBaseline } from './surface';

const current = currentSurface();

test('nothing that was released is broken, and the baseline holds all that is new', () => {
  expect(breaksOf(readBaseline(), current)).toEqual([]);
  expect(readBaseline(), 'run `npm run references`').toEqual(current);
});

const after = (change) => {
  const changed = structuredClone(current);
  const parts = { create: changed.inputs.SandboxCreateRequest, sandbox: changed.outputs.Sandbox };
  change({ ...parts, surface: changed });
  return breaksOf(current, changed);
};
const without =
  (name) =>
  ({ surface }) =>
    (surface.names = surface.names.filter((it) => it !== name));

test.each<[string, (parts: any) => unknown]>([
  ['subject offshoot.v1.sandbox.fork is gone', without('subject offshoot.v1.sandbox.fork')],
  ['route GET /v1/tunnel is gone', without('route GET /v1/tunnel')],
  ['cli fork --count is gone', without('cli fork --count')],
  ['sdk Offshoot is gone', without('sdk Offshoot')],
  ['setting OFFSHOOT_HOME is gone', without('setting OFFSHOOT_HOME')],
  ['SandboxCreateRequest.env is gone', ({ create }) => delete create.properties.env],
  ['SandboxCreateRequest.env is now required', ({ create }) => create.required.push('env')],
  [
    'SandboxCreateRequest.vcpus has a stricter maximum',
    ({ create }) => create.properties.vcpus.maximum--,
  ],
  [
    'SandboxCreateRequest.onLost no longer takes recover',
    ({ create }) => create.properties.onLost.enum.pop(),
  ],
  [
    'SandboxCreateRequest.onLost has another default',
    ({ create }) => (create.properties.onLost.default = 'recover'),
  ],
  [
    'SandboxCreateRequest.timeoutMs has another type',
    ({ create }) => create.properties.timeoutMs.anyOf.pop(),
  ],
  [
    'GET /v1/tunnel.port is gone',
    ({ surface }) => delete surface.inputs['GET /v1/tunnel'].properties.port,
  ],
  ['Sandbox.epoch is gone', ({ sandbox }) => delete sandbox.properties.epoch],
  ['Sandbox.id may now be missing', ({ sandbox }) => sandbox.required.shift()],
  [
    'Sandbox.state may now be asleep',
    ({ sandbox }) => sandbox.properties.state.enum.push('asleep'),
  ],
  [
    'Sandbox.id has another type',
    ({ sandbox }) => (sandbox.properties.id = { anyOf: [{ type: 'string' }, { type: 'null' }] }),
  ],
])('finds that %s', (message, change) => expect(after(change)).toEqual([message]));

test('what only adds is no break', () => {
  const breaks = after(({ create, sandbox, surface }) => {
    surface.names.push('cli new');
    create.properties.colour = { type: 'string' };
    create.properties.vcpus.maximum++;
    create.properties.onLost.enum.push('delete');
    create.properties.template = { anyOf: [{ type: 'null' }, create.properties.template] };
    create.required = [];
    sandbox.properties.colour = { type: 'string' };
    sandbox.required.push('colour');
    sandbox.properties.state.enum.pop();
  });
  expect(breaks).toEqual([]);
});
