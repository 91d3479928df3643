import { createHash } from 'node:crypto';
import { derivedId, image, sizes, token } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import { z } from 'zod';
import { Records } from './records';

/** A stored format: one object for each name. */
const namedImage = z.object({
  version: z.literal(1),
  project: token,
  /** A tagged name without `:latest`, a canonical reference, or the id. */
  name: z.string(),
  /** Made from the image and its sizes, so names for the same thing share it. */
  id: token,
  source: z.string(),
  createdAt: z.string(),
  image,
  sizes,
});
export type NamedImage = z.infer<typeof namedImage>;
export type ImageContent = Pick<NamedImage, 'project' | 'source' | 'image' | 'sizes'>;

const recordId = ({ project, name }: NamedImage) =>
  createHash('sha256').update(`${project}/${name}`).digest('hex');

export const idOf = ({ project, image, sizes }: ImageContent): string =>
  derivedId(project, JSON.stringify([image, sizes.vcpus, sizes.memoryMib, sizes.diskMib]));

/** The images that projects have pulled or built. The caller orders changes to one name. */
export class Images {
  private readonly byProject = new Map<string, Map<string, NamedImage>>();
  private readonly byId = new Map<string, Set<NamedImage>>();

  private constructor(private readonly records: Records<typeof namedImage>) {}

  static async open(store: ObjectStore, log: Pick<Logger, 'error'>): Promise<Images> {
    const records = new Records(store, 'templates', namedImage, log);
    const images = new Images(records);
    for (const entry of await records.all()) images.index(entry);
    return images;
  }

  all(project: string): NamedImage[] {
    return [...(this.byProject.get(project)?.values() ?? [])];
  }

  named(project: string, name: string): NamedImage | undefined {
    return this.byProject.get(project)?.get(name);
  }

  withId(project: string, id: string): NamedImage[] {
    return [...(this.byId.get(id) ?? [])].filter((entry) => entry.project === project);
  }

  /** Points a name at an image. Doing so again changes nothing. */
  async put(name: string, content: ImageContent): Promise<NamedImage> {
    const { project, source, image, sizes } = content;
    const id = idOf(content);
    const before = this.named(project, name);
    if (before?.id === id) return before;
    const createdAt = new Date().toISOString();
    const entry = { version: 1, project, name, id, source, createdAt, image, sizes } as const;
    await this.records.put(recordId(entry), entry);
    if (before) this.unindex(before);
    this.index(entry);
    return entry;
  }

  async remove(entry: NamedImage): Promise<void> {
    await this.records.delete(recordId(entry));
    this.unindex(entry);
  }

  private index(entry: NamedImage): void {
    const { project, name, id } = entry;
    const names = this.byProject.get(project) ?? new Map<string, NamedImage>();
    this.byProject.set(project, names.set(name, entry));
    this.byId.set(id, (this.byId.get(id) ?? new Set<NamedImage>()).add(entry));
  }

  private unindex(entry: NamedImage): void {
    this.byProject.get(entry.project)?.delete(entry.name);
    const twins = this.byId.get(entry.id);
    twins?.delete(entry);
    if (twins?.size === 0) this.byId.delete(entry.id);
  }
}
