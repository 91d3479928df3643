import type { Client } from '../types';
import { invoke, methodsOf, type Input, type Methods } from './methods';

/** A sandbox's `history.*` operations. */
export interface HistoryHandle extends Methods<'history', 'id'> {
  /** The pages of `export`, as they come. Each is whole lines of JSON. */
  lines(input?: Input<'history.export', 'id' | 'after'>): AsyncGenerator<string, void>;
}

export const historyHandle = (client: Client, id: string): HistoryHandle => ({
  ...methodsOf(client, 'history', { id }),
  async *lines(input) {
    let after: string | undefined;
    do {
      const page = await invoke(client, 'history.export', { ...input, after }, { id });
      yield page.text;
      after = page.next ?? undefined;
    } while (after !== undefined);
  },
});
