import type { Client } from '../types';
import { invoke, methodsOf, type Input, type Methods } from './methods';

/** A sandbox's `history.*` operations. */
export interface HistoryHandle extends Omit<Methods<'history', 'id'>, 'patch'> {
  /** The pages of `export`, as they come. Each is whole lines of JSON. */
  lines(input?: Input<'history.export', 'id' | 'after'>): AsyncGenerator<string, void>;
  /** The whole patch between two steps, for `git apply`. */
  patch(input: Input<'history.patch', 'id' | 'after'>): Promise<string>;
}

export function historyHandle(client: Client, id: string): HistoryHandle {
  async function* pages(name: 'history.export' | 'history.patch', input?: object) {
    let after: string | undefined;
    do {
      const page = await invoke(client, name, { ...input, after }, { id });
      yield page.text;
      after = page.next ?? undefined;
    } while (after !== undefined);
  }
  return {
    ...methodsOf(client, 'history', { id }),
    lines: (input) => pages('history.export', input),
    async patch(input) {
      let text = '';
      for await (const page of pages('history.patch', input)) text += page;
      return text;
    },
  };
}
