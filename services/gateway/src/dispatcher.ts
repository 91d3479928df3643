import { Budget, type Bus } from '@offshoot/bus';
import {
  api,
  commandIdOf,
  decodeRequest,
  forwarded,
  isOperation,
  OffshootError,
  parseRequest,
  randomId,
  type Caller,
  type ExecResult,
  type OperationName,
  type RequestOf,
  type ResultOf,
  type Sandbox,
} from '@offshoot/contracts';
import { countRequest, inSpan, SpanKind } from '@offshoot/telemetry';
import type { Authenticate } from './auth';
import { fingerprintOf, type Idempotency } from './idempotency';
import type { Interruptible, Router } from './router';
import type { Traces } from './traces';

const STORED_OUTPUT_LENGTH = 32 * 1024;

/** A request as either door received it. */
export interface Incoming {
  /** `<resource>.<verb>`, unchecked. */
  name: string;
  /** Takes a lower-case name. */
  header(name: string): string | undefined;
  /** Called only once the key is known to be good. */
  body(): Promise<Uint8Array> | Uint8Array;
}

/** An exec's outcome may be that its sandbox is gone. That is never shown as an exit code. */
function execInterruption(caller: Caller): Interruptible<ExecResult> {
  const commandId = commandIdOf(caller);
  return {
    advice: `after a resume, read command ${commandId} or repeat this request with its key`,
    onGone: (cause) => ({
      commandId,
      outcome: 'sandbox_lost',
      ...{ exitCode: null, signal: null, durationMs: 0 },
      ...{ stdout: '', stderr: '', truncated: false, stdoutBytes: 0, stderrBytes: 0 },
      cause,
    }),
  };
}

/** What a repeat of an exec gets. The whole output stays in the guest, and not in Redis for a day. */
function shortenExec(result: unknown): ExecResult {
  const { stdout, stderr, truncated, ...rest } = result as ExecResult;
  const head = (text: string) => text.slice(0, STORED_OUTPUT_LENGTH).replace(/\p{Surrogate}$/u, '');
  const cut = Math.max(stdout.length, stderr.length) > STORED_OUTPUT_LENGTH;
  return { ...rest, stdout: head(stdout), stderr: head(stderr), truncated: truncated || cut };
}

/** The one path of every public request: key, schema, idempotency, and on to its owner. */
export class Dispatcher {
  private readonly budget = new Budget();

  constructor(
    private readonly bus: Bus,
    private readonly authenticate: Authenticate,
    private readonly idempotency: Idempotency,
    private readonly router: Router,
    private readonly traces: Traces,
  ) {}

  async handle(incoming: Incoming): Promise<unknown> {
    const { name, project } = this.admit(incoming);
    const run = async () => {
      const body = await incoming.body();
      const key = incoming.header('idempotency-key');
      return this.budget.within(body.length, () => this.perform(name, body, project, key));
    };
    const parent = incoming.header('traceparent') ?? '';
    return inSpan(`gateway.${name}`, run, { parent, project, kind: SpanKind.SERVER });
  }

  /** A request that is turned away is counted, but gets no span: those are kept for projects. */
  private admit(incoming: Incoming): { name: OperationName; project: string } {
    const { name } = incoming;
    try {
      const project = this.authenticate(incoming.header('authorization'));
      if (isOperation(name)) return { name, project };
      const shown = JSON.stringify(name.slice(0, 100));
      throw new OffshootError('not_found', `there is no operation ${shown}`);
    } catch (error) {
      const operation = `gateway.${isOperation(name) ? name : 'unknown'}`;
      countRequest(operation, OffshootError.from(error).code, 0);
      throw error;
    }
  }

  private perform(name: OperationName, body: Uint8Array, project: string, key: string | undefined) {
    const request: object = parseRequest(api[name].request, decodeRequest(body));
    const forward = (operationId: string) => this.forward(name, request, { project, operationId });
    if (key === undefined || !api[name].changes) return forward(randomId());
    const fingerprint = fingerprintOf(name, request);
    const toStore = name === 'sandbox.exec' ? shortenExec : undefined;
    return this.idempotency.once({ project, key, fingerprint, toStore }, forward);
  }

  private async forward(name: OperationName, request: object, caller: Caller): Promise<unknown> {
    if (name === 'trace.get') {
      return this.traces.get(caller.project, (request as RequestOf<typeof name>).traceId);
    }
    const send = (nodeId?: string) => this.bus.call(forwarded[name], { caller, request }, nodeId);
    if (api[name].owner === 'vm-host') {
      const interruptible = name === 'sandbox.exec' ? execInterruption(caller) : undefined;
      return this.router.deliver(
        caller.project,
        (request as { id: string }).id,
        send,
        interruptible,
      );
    }
    const result = await send();
    // The first command usually follows at once, and need not ask where the sandbox is.
    if (name === 'sandbox.create' || name === 'sandbox.resume')
      this.router.remember(result as Sandbox);
    if (name === 'sandbox.fork') {
      for (const child of (result as ResultOf<typeof name>).sandboxes) this.router.remember(child);
    }
    return result;
  }
}
