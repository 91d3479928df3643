import {
  hasCode,
  OffshootError,
  randomId,
  type OperationName,
  type RequestOf,
  type ResultOf,
  type Sandbox,
} from '@offshoot/contracts';
import type { Context } from '../dispatcher';
import type { Kit } from '../kit';
import { throughRestart } from '../through-restart';

const MAX_TRIES = 100;

type Own<Name extends OperationName> = Omit<RequestOf<Name>, 'id'>;

/** Should the gateway die, the timeout deletes it. */
const terms = (timeoutMs: number) =>
  ({
    timeoutMs,
    onTimeout: 'delete',
    onLost: 'keep',
    checkpointEveryMs: null,
    history: false,
    idleMs: null,
    network: { mode: 'off' },
  }) as const;

/** A sandbox with no network, which lasts for one operation. */
export class Throwaway implements AsyncDisposable {
  private constructor(
    private readonly kit: Kit,
    private readonly context: Context,
    readonly sandbox: Sandbox,
  ) {}

  static fork(
    kit: Kit,
    context: Context,
    role: string,
    request: RequestOf<'sandbox.fork'> & { timeoutMs: number },
  ) {
    return Throwaway.start(kit, context, role, async (marked, part) => {
      const asked = { ...request, ...terms(request.timeoutMs) };
      return (await kit.act(marked, part, 'sandbox.fork', asked)).sandboxes[0];
    });
  }

  static create(
    kit: Kit,
    context: Context,
    role: string,
    request: RequestOf<'sandbox.create'> & { timeoutMs: number },
  ) {
    return Throwaway.start(kit, context, role, (marked, part) =>
      kit.act(marked, part, 'sandbox.create', { ...request, ...terms(request.timeoutMs) }),
    );
  }

  /** A retry of the operation goes on in the sandbox of the try before, unless that has deleted it. */
  private static async start(
    kit: Kit,
    context: Context,
    role: string,
    make: (marked: Context, part: string) => Promise<Sandbox | undefined>,
  ): Promise<Throwaway> {
    for (let tries = 0; tries < MAX_TRIES; tries++) {
      const sandbox = await make({ ...context, throwaway: true }, `${role} ${tries}`);
      if (sandbox && !sandbox.state.startsWith('delet'))
        return new Throwaway(kit, context, sandbox);
    }
    throw new OffshootError('idempotency_conflict', `this key has been tried ${MAX_TRIES} times`);
  }

  get id(): string {
    return this.sandbox.id;
  }

  /** Calls with one `part` act once. */
  call<Name extends OperationName>(
    name: Name,
    request: Own<Name>,
    part = randomId(),
  ): Promise<ResultOf<Name>> {
    const { id } = this;
    return this.kit.act(this.context, `${id} ${part}`, name, { ...request, id } as RequestOf<Name>);
  }

  /** Never fails. */
  async [Symbol.asyncDispose](): Promise<void> {
    const { log, scale } = this.kit;
    const remove = () => this.call('sandbox.delete', { discard: true }, 'delete');
    await throughRestart(scale, remove).catch((err: unknown) => {
      if (hasCode(err, 'not_found')) return;
      log.warn({ err, sandboxId: this.id }, 'a throwaway sandbox is left to its timeout');
    });
  }
}
