import type { Client } from '../types';
import { methodsOf, type Input, type Methods } from './methods';

/** A sandbox's `history.*` operations. */
export interface HistoryHandle extends Omit<Methods<'history', 'id'>, 'patch'> {
  /** The whole patch between two steps, for `git apply`. */
  patch(input: Input<'history.patch', 'id' | 'after'>): Promise<string>;
}

export function historyHandle(client: Client, id: string): HistoryHandle {
  const methods = methodsOf(client, 'history', { id });
  return {
    ...methods,
    async patch(input) {
      let text = '';
      for await (const page of methods.patch(input)) text += page;
      return text;
    },
  };
}
