import {
  api,
  OffshootError,
  type OperationName,
  type RequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import type { CallOptions, Client } from '../types';

type ResourceOf<Name> = Name extends `${infer Of}.${string}` ? Of : never;
export type Resource = ResourceOf<OperationName>;

/** An operation's request, less what a handle fills in, and the options of the call. */
export type Input<
  Name extends OperationName,
  Bound extends string = never,
> = string extends keyof RequestOf<Name>
  ? CallOptions
  : Omit<RequestOf<Name>, Bound> & Omit<CallOptions, keyof RequestOf<Name>>;

type ItemOf<Page> = Page extends { text: string }
  ? string
  : { [Key in keyof Page]: Page[Key] extends (infer Item)[] ? Item : never }[keyof Page];

/** `await` gives the first page, and `for await` the items, or the text, of every page. */
export type Paged<Page> = Promise<Page> & AsyncIterable<ItemOf<Page>>;

type Output<Name extends OperationName> =
  ResultOf<Name> extends { next: string | null } ? Paged<ResultOf<Name>> : Promise<ResultOf<Name>>;

export type Method<Name extends OperationName, Bound extends string = never> =
  Record<never, never> extends Input<Name, Bound>
    ? (input?: Input<Name, Bound>) => Output<Name>
    : (input: Input<Name, Bound>) => Output<Name>;

/** By verb, the operations of a resource whose requests have all the fields `Bound`. */
export type Methods<Of extends Resource, Bound extends string = never> = {
  [
    Name in OperationName as Name extends `${Of}.${infer Verb}`
      ? [Bound] extends [keyof RequestOf<Name>]
        ? Verb
        : never
      : never
  ]: Method<Name, Bound>;
};

type Fields = Record<string, unknown>;

const NAMES = Object.keys(api) as OperationName[];
export const RESOURCES = [...new Set(NAMES.map((name) => name.replace(/\..*/, '') as Resource))];

const CALL_OPTIONS = ['signal', 'traceparent', 'idempotencyKey'] satisfies (keyof CallOptions)[];
const takes = (name: OperationName, field: string) => field in api[name].request.shape;

/** Calls an operation with one object that holds both its fields and the call's options. */
export async function invoke<Name extends OperationName>(
  client: Pick<Client, 'call'>,
  name: Name,
  input: object = {},
  bound: Fields = {},
): Promise<ResultOf<Name>> {
  if (typeof input !== 'object' || input === null) {
    throw new OffshootError('invalid_request', `${name} takes an object, with its fields by name`);
  }
  const request: Fields = { ...input };
  const given = Object.keys(bound).find((field) => request[field] !== undefined);
  if (given) throw new OffshootError('invalid_request', `"${given}" cannot be given here`);
  const options: Fields = {};
  for (const option of CALL_OPTIONS.filter((each) => !takes(name, each))) {
    options[option] = request[option];
    delete request[option];
  }
  return client.call(name, { ...request, ...bound } as RequestOf<Name>, options);
}

function paged(ask: (input?: Fields) => Promise<Fields>, input?: Fields) {
  const first = ask(input);
  return Object.assign(first, {
    async *[Symbol.asyncIterator]() {
      for (let page = await first; ; page = await ask({ ...input, after: page.next })) {
        const list = Object.values(page).find((value): value is unknown[] => Array.isArray(value));
        yield* list ?? [page.text];
        if (page.next === null) return;
      }
    },
  });
}

/** Makes `Methods` from the contracts, so that a new operation needs no code here. */
export function methodsOf<Of extends Resource, Bound extends string = never>(
  client: Pick<Client, 'call'>,
  resource: Of,
  bound = {} as Record<Bound, string>,
): Methods<Of, Bound> {
  const methods = NAMES.filter(
    (name) =>
      name.startsWith(`${resource}.`) && Object.keys(bound).every((field) => takes(name, field)),
  ).map((name) => {
    const ask = (input?: Fields) => invoke(client, name, input, bound);
    const method = takes(name, 'after') ? (input?: Fields) => paged(ask, input) : ask;
    return [name.slice(resource.length + 1), method];
  });
  return Object.fromEntries(methods) as Methods<Of, Bound>;
}

/** Gives `target` those of `methods` that it has no version of. */
export function extend<Target extends object, More extends object>(target: Target, methods: More) {
  const missing = Object.entries(methods).filter(([verb]) => !(verb in target));
  return Object.assign(target, Object.fromEntries(missing)) as Target & Omit<More, keyof Target>;
}

/** For options that no server sees, and so that no server would refuse. */
export function refuseUnknown(rest: object): void {
  const [unknown] = Object.keys(rest);
  if (unknown !== undefined) {
    throw new OffshootError('invalid_request', `unknown option ${JSON.stringify(unknown)}`);
  }
}
