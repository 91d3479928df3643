import {
  INTERPRETER_PORT,
  MAX_PUBLIC_PORTS,
  OffshootError,
  stateError,
  type Caller,
  type ParsedRequestOf,
  type Sandbox,
} from '@offshoot/contracts';
import type { Parts } from './parts';

/** Makes a port public or private. Safe to repeat. */
export function setPort(
  { settler, records }: Parts,
  request: ParsedRequestOf<'port.set'>,
  { project }: Caller,
): Promise<Sandbox> {
  return settler.inTurn(project, request.id, async (record) => {
    const { sandbox } = record;
    if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
    if (sandbox.ingress.public && !request.public && request.port !== INTERPRETER_PORT) {
      const message = `sandbox ${sandbox.id} was created with every port public`;
      throw new OffshootError('wrong_state', message);
    }
    if (sandbox.publicPorts.includes(request.port) === request.public) return sandbox;
    const publicPorts = request.public
      ? [...sandbox.publicPorts, request.port].sort((a, b) => a - b)
      : sandbox.publicPorts.filter((port) => port !== request.port);
    if (publicPorts.length > MAX_PUBLIC_PORTS) {
      throw new OffshootError(
        'too_large',
        `a sandbox has at most ${MAX_PUBLIC_PORTS} public ports`,
      );
    }
    return (await records.save(record, { publicPorts })).sandbox;
  });
}
