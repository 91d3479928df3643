import {
  isBrokered,
  OffshootError,
  stateError,
  vmHostCalls,
  type Caller,
  type Confines,
  type ParsedRequestOf,
  type Sandbox,
} from '@offshoot/contracts';
import type { Parts } from './parts';
import { confinesOf, leaseOf, type SandboxRecord } from './record';
import { requireHeard } from './transitions';

type Wanted = Omit<ParsedRequestOf<'sandbox.update'>, 'id'>;

export function amended(before: Confines, wanted: Wanted): Confines {
  const { network, limits, secrets, headers, idleMs } = before;
  if (Array.isArray(wanted.headers)) throw new Error('the gateway did not seal the header rules');
  return {
    network: wanted.network ?? network,
    limits: { ...limits, ...wanted.limits },
    secrets,
    headers: wanted.headers ?? headers,
    idleMs: wanted.idleMs === undefined ? idleMs : wanted.idleMs,
  };
}

/** Has the node hold a running guest to `confines`, and then says so in the record. In its turn. */
export async function applyConfines(
  parts: Parts,
  record: SandboxRecord,
  confines = confinesOf(record.sandbox),
): Promise<SandboxRecord> {
  const { bus, records } = parts;
  const { nodeId } = record.sandbox;
  await requireHeard(parts, nodeId);
  // If this is cut short, upkeep finds the mark, and puts the guest back under what the record says.
  const intent = await records.save(record, { notes: { confining: true } }, { hold: true });
  const { sequence } = intent.sandbox;
  await bus.call(vmHostCalls.confine, { ...leaseOf(intent), confines, sequence }, nodeId);
  return records.save(intent, { ...confines, notes: { confining: false } });
}

/** Safe to repeat. A sandbox with no guest gets it at its next start. */
export function update(
  parts: Parts,
  request: ParsedRequestOf<'sandbox.update'>,
  { project }: Caller,
): Promise<Sandbox> {
  return parts.settler.inTurn(project, request.id, async (record) => {
    const { sandbox } = record;
    if (sandbox.state === 'deleted') throw stateError(sandbox, 'there');
    if (request.headers !== undefined && !isBrokered(sandbox)) {
      const why = 'was created with no header rules and no secrets, so it does not trust the proxy';
      throw new OffshootError('wrong_state', `sandbox ${sandbox.id} ${why} that would add them`);
    }
    const confines = amended(sandbox, request);
    if (sandbox.state === 'running') return (await applyConfines(parts, record, confines)).sandbox;
    // A guest that is only cut off may come back, with what it had.
    return (await parts.records.save(record, { ...confines, notes: { confining: true } })).sandbox;
  });
}
