import { Budget, type Bus } from '@offshoot/bus';
import {
  api,
  commandIdOf,
  decodeRequest,
  derivedId,
  forwarded,
  isOperation,
  OffshootError,
  parseRequest,
  randomId,
  type Caller,
  type ExecResult,
  type OperationName,
  type OwnedBy,
  type ParsedRequestOf,
  type RequestOf,
  type ResultOf,
  type Sandbox,
} from '@offshoot/contracts';
import { countRequest, inSpan, SpanKind } from '@offshoot/telemetry';
import type { Clearance } from './access/clearance';
import type { Guard } from './access/guard';
import type { Principal } from './access/principal';
import { RULES } from './access/rules';
import { lostResult } from './exec-results';
import type { History } from './history';
import type { Idempotency } from './idempotency';
import { quietPollOf } from './polls';
import { repeatOf } from './repeats';
import type { Interruptible, Router } from './router';
import type { Secrets } from './secrets/secrets';

const STARTS: OperationName[] = ['sandbox.create', 'sandbox.resume', 'sandbox.rewind'];

/** A request as either door received it. */
export interface Incoming {
  /** `<resource>.<verb>`, unchecked. */
  name: string;
  /** Takes a lower-case name. */
  header(name: string): string | undefined;
  /** Called only once the key is known to be good. */
  body(): Promise<Uint8Array> | Uint8Array;
}

export interface Context extends Caller {
  principal: Principal;
}

/**
 * Carries out one part of an operation that has been cleared, with no check of scope, no audit entry
 * and no stored result. A retry of the whole that gives the same `part` finds what this one made.
 */
export type Act = <Name extends OperationName>(
  context: Context,
  part: string,
  name: Name,
  request: RequestOf<Name>,
) => Promise<ResultOf<Name>>;

/** The operations that the gateway carries out itself. */
export type OwnOperations = {
  [Name in OwnedBy<'gateway'>]: (
    request: ParsedRequestOf<Name>,
    context: Context,
  ) => Promise<ResultOf<Name>>;
};

/** An exec's outcome may be that its sandbox is gone. */
function execInterruption(caller: Caller): Interruptible<ExecResult> {
  const commandId = commandIdOf(caller);
  return {
    advice: `after a resume, read command ${commandId} or repeat this request with its key`,
    onGone: (cause) => ({ commandId, ...lostResult(cause) }),
  };
}

interface Parts {
  bus: Bus;
  guard: Guard;
  clearance: Clearance;
  idempotency: Idempotency;
  router: Router;
  secrets: Pick<Secrets, 'require' | 'seal'>;
  history: Pick<History, 'exec'>;
  own: OwnOperations;
}

/** The one path of every public request: key, schema, reach, idempotency, quota, and on to its owner. */
export class Dispatcher {
  private readonly budget = new Budget();

  constructor(private readonly parts: Parts) {}

  async handle(incoming: Incoming): Promise<unknown> {
    const { name, principal } = await this.admit(incoming);
    const run = async () => {
      const body = await incoming.body();
      const key = incoming.header('idempotency-key');
      return this.budget.within(body.length, () =>
        this.perform(name, decodeRequest(body), principal, key),
      );
    };
    const parent = incoming.header('traceparent') ?? '';
    const { project } = principal;
    return inSpan(`gateway.${name}`, run, { parent, project, kind: SpanKind.SERVER });
  }

  /** For a door that speaks another protocol, and has admitted its caller. */
  call<Name extends OperationName>(
    principal: Principal,
    name: Name,
    request: RequestOf<Name>,
  ): Promise<ResultOf<Name>> {
    const run = async () => {
      this.parts.guard.permit(principal, name, RULES[name]);
      return (await this.perform(name, request, principal)) as ResultOf<Name>;
    };
    return inSpan(`gateway.${name}`, run, { project: principal.project, kind: SpanKind.SERVER });
  }

  readonly act: Act = async (context, part, name, request) => {
    const operationId = derivedId(context.operationId, part);
    const parsed: object = parseRequest(api[name].request, request);
    return (await this.forward(name, parsed, { ...context, operationId })) as ResultOf<typeof name>;
  };

  /** A request that is turned away is counted, but gets no span: those are kept for projects. */
  private async admit(incoming: Incoming): Promise<{ name: OperationName; principal: Principal }> {
    const name = isOperation(incoming.name) ? incoming.name : undefined;
    try {
      const authorization = incoming.header('authorization');
      const rule = name && RULES[name];
      const principal = await this.parts.guard.admit(authorization, name ?? 'unknown', rule);
      if (name) return { name, principal };
      const shown = JSON.stringify(incoming.name.slice(0, 100));
      throw new OffshootError('not_found', `there is no operation ${shown}`);
    } catch (error) {
      countRequest(`gateway.${name ?? 'unknown'}`, OffshootError.from(error).code, 0);
      throw error;
    }
  }

  private async perform(name: OperationName, given: unknown, principal: Principal, key?: string) {
    const { clearance, idempotency } = this.parts;
    const request: object = parseRequest(api[name].request, given);
    const errand = { principal, name, rule: RULES[name], request };
    const project = await clearance.projectOf(errand);
    const forward = (operationId: string) =>
      clearance.carryOut(errand, (quota) =>
        this.forward(name, request, { principal, project, operationId, quota }),
      );
    if (key === undefined || !api[name].changes) return forward(randomId());

    const repeat = repeatOf(name, request, principal);
    return idempotency.once({ project: principal.project, key, ...repeat }, forward);
  }

  private async forward(name: OperationName, request: object, context: Context): Promise<unknown> {
    const { bus, router, own } = this.parts;
    if (api[name].owner === 'gateway') {
      return own[name as OwnedBy<'gateway'>](request as never, context);
    }
    const { project, operationId, quota, throwaway } = context;
    const caller = { project, operationId, quota, throwaway };
    const send = (nodeId?: string) => bus.call(forwarded[name], { caller, request }, nodeId);
    if (name === 'sandbox.exec') {
      const exec = request as ParsedRequestOf<typeof name>;
      const options = { interruptible: execInterruption(caller) };
      const run = () => router.deliver<unknown>(caller.project, exec.id, send, options);
      return this.parts.history.exec(exec, context, run as () => Promise<ExecResult>);
    }
    if (api[name].owner === 'vm-host') {
      const { id } = request as { id: string };
      const result = await router.deliver(caller.project, id, send, {
        poll: quietPollOf(name, request),
      });
      const hasHistory = name === 'command.start' && (await router.historyOf(caller.project, id));
      return hasHistory ? { ...(result as object), history: true } : result;
    }
    if (name === 'sandbox.create' || name === 'group.create') {
      const { secrets = [] } = request as ParsedRequestOf<typeof name>;
      if (secrets.length > 0) await this.parts.secrets.require(caller.project, secrets);
    }
    if (name === 'sandbox.create' || name === 'sandbox.update') {
      const { headers } = request as ParsedRequestOf<typeof name>;
      if (headers)
        request = { ...request, headers: await this.parts.secrets.seal(caller.project, headers) };
    }
    const result = await send();
    // The first command usually follows at once, and need not ask where the sandbox is.
    if (STARTS.includes(name)) router.remember(result as Sandbox);
    if (name === 'sandbox.fork') {
      for (const child of (result as ResultOf<typeof name>).sandboxes) router.remember(child);
    }
    return result;
  }
}
