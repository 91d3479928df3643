import { stateError } from '@offshoot/contracts';
import { create } from './births';
import { checkpoint, snapshot } from './captures';
import { update } from './confine';
import { remove } from './deletion';
import { drain, removeNode, undrain } from './drain';
import { fork } from './fork';
import { createGroup } from './groups/create';
import { withMembers } from './groups/members';
import { deleteGroup, requireThere, updateGroup } from './groups/tend';
import { exportSteps, getStep, listSteps } from './history/reading';
import { rewind } from './history/rewind';
import { listSandboxes } from './listing';
import type { Parts } from './parts';
import { setPort } from './ports';
import { resume } from './resume';
import { changeTimeout, pause } from './transitions';
import { createVolume, deleteVolume, getVolume, listVolumes } from './volumes';

/** Serves the public operations that the gateway forwards. */
export function serveOperations(parts: Parts): void {
  const { bus, records, groups, nodes, samples } = parts;
  async function getSandbox(project: string, id: string) {
    const { sandbox } = await records.get(project, id);
    if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
    return sandbox;
  }

  bus.serveOperations('scheduler', {
    'sandbox.create': (request, caller) => create(parts, request, caller),
    'sandbox.pause': (request, caller) => pause(parts, request, caller),
    'sandbox.resume': (request, caller) => resume(parts, request, caller),
    'sandbox.timeout': (request, caller) => changeTimeout(parts, request, caller),
    'sandbox.delete': (request, caller) => remove(parts, request, caller),
    'sandbox.snapshot': (request, caller) => snapshot(parts, request, caller),
    'sandbox.checkpoint': (request, caller) => checkpoint(parts, request, caller),
    'sandbox.fork': async (request, caller) => ({ sandboxes: await fork(parts, request, caller) }),
    'sandbox.list': (request, { project }) => listSandboxes(records, project, request),
    'sandbox.get': ({ id }, { project }) => getSandbox(project, id),
    'sandbox.rewind': (request, caller) => rewind(parts, request, caller),
    'history.list': (request, { project }) => listSteps(parts, project, request),
    'history.get': (request, { project }) => getStep(parts, project, request),
    'history.export': (request, { project }) => exportSteps(parts, project, request),
    'group.create': (request, caller) => createGroup(parts, request, caller),
    'group.list': (request, { project }) => groups.list(project, request),
    'group.update': (request, caller) => updateGroup(parts, request, caller),
    'group.delete': ({ id }, caller) => deleteGroup(parts, id, caller),
    async 'group.get'({ id }, { project }) {
      const { group } = await groups.get(project, id);
      requireThere(group);
      return withMembers(parts, group);
    },
    'sandbox.update': (request, caller) => update(parts, request, caller),
    async 'sandbox.metrics'({ id, from }, { project }) {
      await getSandbox(project, id);
      return { samples: await samples.of(id, from) };
    },
    'volume.create': (request, caller) => createVolume(parts, request, caller),
    'volume.get': ({ name }, { project }) => getVolume(parts, project, name),
    'volume.list': (request, { project }) => listVolumes(parts, project, request),
    'volume.delete': ({ name }, { project }) => deleteVolume(parts, project, name),
    'port.set': (request, caller) => setPort(parts, request, caller),
    'node.list': async () => ({ nodes: (await nodes.all()).map(({ status }) => status) }),
    'node.drain': ({ id }) => drain(parts, id),
    'node.undrain': ({ id }) => undrain(parts, id),
    'node.remove': ({ id }) => removeNode(parts, id),
  });
}
