import { api, type ImageReport, type Template } from '@offshoot/contracts';
import * as z from 'zod';
import type { Watcher } from '../progress';

/** What a job was asked to do. It is stored, which is safe since requests only ever gain fields. */
export const order = z.discriminatedUnion('kind', [
  z.object({ kind: z.literal('pull'), request: api['template.pull'].request }),
  z.object({ kind: z.literal('build'), request: api['template.build'].request }),
  z.object({ kind: z.literal('prepare'), request: api['template.prepare'].request }),
]);
export type Order = z.output<typeof order>;

export interface JobProgress extends Watcher {
  id: string;
  /** Throws unless the job is still this replica's. It comes before what must not be done late. */
  confirm(): Promise<void>;
  /** Those so far, including any from before a restart. */
  reports(): readonly ImageReport[];
  report(report: ImageReport): void;
  dropTask(id: string): void;
}

/** Carries orders out. */
export interface Work {
  /** Throws for what can be refused before there is a job. */
  check(project: string, order: Order): Promise<void>;
  /** Runs again after a restart, so it must be safe to repeat. It ends soon after an abort. */
  run(project: string, order: Order, progress: JobProgress): Promise<Template | null>;
}

export function descriptionOf({ kind, request }: Order): string {
  if (kind === 'build') return request.name;
  if (kind === 'pull') return request.image ?? request.name ?? request.upload ?? '';
  const [first = '', ...rest] = new Set(request.images);
  return rest.length === 0 ? first : `${rest.length + 1} images`;
}
