import { Offshoot, type OperationName, type RequestOf, type ResultOf } from '@offshoot/sdk';
import { openClient } from './client';
import { printResult, type JsonFlag } from './output';

export const call = async <Name extends OperationName>(name: Name, request: RequestOf<Name>) =>
  (await openClient()).call(name, request);

/** Calls an operation and prints its result, which without `--json` is `linesOf` it, or nothing. */
export async function callAndPrint<Name extends OperationName>(
  flags: JsonFlag,
  name: Name,
  request: RequestOf<Name>,
  linesOf: (result: ResultOf<Name>) => string[] = () => [],
): Promise<void> {
  const result = await call(name, request);
  printResult(flags, result, linesOf(result));
}

export const openOffshoot = async () => Offshoot.from(await openClient());

/** The items of every page of a list. */
export async function allOf<Item>(list: AsyncIterable<Item>): Promise<Item[]> {
  const items: Item[] = [];
  for await (const item of list) items.push(item);
  return items;
}
