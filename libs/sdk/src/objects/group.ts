import { ignoring, type Group, type MemberResult } from '@offshoot/contracts';
import type { Client } from '../types';
import { extend, invoke, methodsOf, type Input, type Methods } from './methods';
import type { Orphans } from './orphans';
import {
  programFields,
  sandboxHandle,
  withEncodedInput,
  type Program,
  type SandboxHandle,
} from './sandbox';

export type GroupExecOptions = Omit<
  Input<'group.exec', 'id' | 'after' | 'argv' | 'script'>,
  'stdin' | 'stdinEncoding'
> & { stdin?: string | Uint8Array };

class Handle implements AsyncDisposable {
  readonly id: string;
  /** By index. A member that is replaced keeps its id. */
  readonly members: SandboxHandle[];
  readonly #client: Client;

  /** `info` is the group as it was when this handle was made. `get()` asks for the present one. */
  constructor(
    client: Client,
    orphans: Orphans,
    readonly info: Group,
  ) {
    [this.#client, this.id] = [client, info.id];
    this.members = info.members.map(({ id }) => sandboxHandle(client, orphans, id));
    extend(this, methodsOf(client, 'group', { id: this.id }));
  }

  /** Each member's result, as it ends. Nothing runs until the loop begins, and leaving it kills nothing. */
  async *exec(
    program: Program,
    options: GroupExecOptions = {},
  ): AsyncGenerator<MemberResult, void> {
    const bound = { id: this.id, ...programFields(program) };
    let input: object = withEncodedInput(options);
    for (;;) {
      const { results, next } = await invoke(this.#client, 'group.exec', input, bound);
      yield* results;
      if (next === null) return;
      input = { ...input, after: next, idempotencyKey: null };
    }
  }

  /** What all its members have used and cost. */
  usage(options?: Input<'usage.get', 'groupId'>) {
    return invoke(this.#client, 'usage.get', options, { groupId: this.id });
  }

  /** Deletes the group and all its members, if it is still there. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.#client.call('group.delete', { id: this.id }).catch(ignoring('not_found'));
  }
}

/** One rollout group. It also has `get`, `update` and `delete`. */
export type GroupHandle = Handle & Omit<Methods<'group', 'id'>, keyof Handle>;

export const groupHandle = (client: Client, orphans: Orphans, group: Group) =>
  new Handle(client, orphans, group) as GroupHandle;
