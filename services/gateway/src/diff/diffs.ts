import {
  MAX_PAGE_BYTES,
  type FileChange,
  type ParsedRequestOf,
  type ResultOf,
} from '@offshoot/contracts';
import { IgnoreRules } from '@offshoot/dockerfile';
import { LRUCache } from 'lru-cache';
import type { Context } from '../dispatcher';
import { headOf, jsonBytes } from '../exec-results';
import type { Kit } from '../kit';
import { Throwaway } from '../throwaway/throwaway';
import { toolOutput } from '../throwaway/tool';
import { Comparison, type Tools } from './compare';

const MAX_WORK_MS = 900_000;
const KEPT = { maxSize: 128 * 2 ** 20, ttl: 60_000, ttlAutopurge: true, updateAgeOnGet: true };
const CHANGE_BYTES = 500;

type Request = ParsedRequestOf<'history.diff'>;

/**
 * Compares two steps, in a throwaway fork of each, since the host never reads a guest's filesystem.
 * Steps never change, so a page is the same whether it comes from a kept result or is worked out anew.
 */
export class Diffs {
  private readonly lists = new LRUCache<string, FileChange[]>({
    ...KEPT,
    sizeCalculation: (changes) => 1 + changes.length * CHANGE_BYTES,
  });
  private readonly patches = new LRUCache<string, string>({
    ...KEPT,
    sizeCalculation: (text) => 1 + text.length,
  });

  constructor(private readonly kit: Kit) {}

  async list(request: Request, context: Context): Promise<ResultOf<'history.diff'>> {
    const all = await this.compared(request, context, this.lists, (of) => of.changes());
    const start = Number(request.after ?? 0);
    let bytes = 0;
    const end = all.findIndex(
      (each, at) => at >= start && (bytes += jsonBytes(each) + 3) > MAX_PAGE_BYTES,
    );
    return end < 0
      ? { changes: all.slice(start), next: null }
      : { changes: all.slice(start, end), next: String(end) };
  }

  async patch(request: Request, context: Context): Promise<ResultOf<'history.patch'>> {
    const all = await this.compared(request, context, this.patches, (of) => of.patch());
    const start = Number(request.after ?? 0);
    const text = headOf(all.slice(start), MAX_PAGE_BYTES);
    const end = start + text.length;
    return { text, next: end < all.length ? String(end) : null };
  }

  private async compared<T extends object | string>(
    { id, from, to, path, exclude = [] }: Request,
    context: Context,
    kept: LRUCache<string, T>,
    work: (comparison: Comparison) => Promise<T>,
  ): Promise<T> {
    const { kit } = this;
    const rules = new IgnoreRules(exclude.join('\n'), 'exclude');
    for (const step of [from, to]) await kit.act(context, 'step', 'history.get', { id, step });
    const key = JSON.stringify([context.project, id, from, to, path, exclude]);
    const earlier = kept.get(key);
    if (earlier !== undefined) return earlier;

    const timeoutMs = Math.ceil(MAX_WORK_MS * kit.scale);
    const fork = (role: string, step: number) =>
      Throwaway.fork(kit, context, role, { id, step, timeoutMs, stopProcesses: true });
    await using before = await fork('before', from);
    await using after = await fork('after', to);
    const toolsOf =
      (guest: Throwaway): Tools =>
      (words, input) =>
        toolOutput(guest, words, input);
    const result = await work(
      new Comparison({ before: toolsOf(before), after: toolsOf(after) }, path, rules),
    );
    kept.set(key, result);
    return result;
  }
}
