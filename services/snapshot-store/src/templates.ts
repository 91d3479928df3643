import type { Bus } from '@offshoot/bus';
import {
  imageCacheCalls,
  mibOf,
  OffshootError,
  pinnedReference,
  type Caller,
  type ParsedRequestOf,
  type ResultOf,
  type SnapshotManifest,
  type Template,
} from '@offshoot/contracts';
import { KeyedQueue } from '@offshoot/service';
import { LRUCache } from 'lru-cache';
import type { Catalogue } from './catalogue';
import { describe, nameOf, type Listed, type ListedImage } from './describe';
import { idOf, type ImageContent, type Images } from './images';
import { isTaggedName, looksLikeReference, plainName, referenceOf, withoutTag } from './names';

/** A page must fit one message, however many labels its images have. */
const MAX_PAGE_BYTES = 768 * 1024;
const TAGS_SHOWN = 10;
const DELETIONS_KEPT = 10_000;

const unknown = (name: string, hint = '') =>
  new OffshootError('not_found', `there is no template ${JSON.stringify(name)}${hint}`);
const taken = (name: string) =>
  new OffshootError('already_exists', `there is already a template "${name}"`);

/** What a sandbox can be created from: named snapshots, a project's images, and built-in images. */
export class Templates {
  /** Snapshots and images share a project's names, so changes to them take turns. */
  private readonly turns = new KeyedQueue();
  private readonly deletedImages = new LRUCache<string, Template>({ max: DELETIONS_KEPT });

  constructor(
    private readonly catalogue: Catalogue,
    private readonly images: Images,
    private readonly bus: Pick<Bus, 'call'>,
  ) {}

  /** By name, then id, then image reference. */
  async find(project: string, text: string): Promise<Listed | undefined> {
    const { catalogue, images } = this;
    const name = plainName(text);
    return (
      images.named(project, name) ??
      catalogue.findNamed(project, name) ??
      images.withId(project, name)[0] ??
      (await this.builtIn()).find((each) => each.name === name) ??
      images.named(project, referenceOf(text) ?? '')
    );
  }

  async get(project: string, text: string): Promise<Listed> {
    const found = await this.find(project, text);
    if (!found) throw unknown(text);
    return found;
  }

  /** Like `get`, but imports a reference that is new, or whose filesystem exceeds `diskMib`. */
  async resolve(project: string, text: string, diskMib?: number): Promise<Listed> {
    const found = await this.find(project, text);
    const reference = referenceOf(text);
    if (found && !('image' in found && found.name === reference)) return found;
    if (found && (diskMib ?? Infinity) >= mibOf(found.image.diskBytes)) return found;
    if (!found) await this.refuseUnknownTag(project, text);
    if (reference === undefined || !(found ?? looksLikeReference(text))) throw unknown(text);

    const imported = await this.bus.call(imageCacheCalls.import, {
      project,
      reference: pinnedReference(reference, found?.image),
      diskMib,
    });
    // A smaller filesystem serves every size that the larger did, since a guest grows it.
    const { start = null, ready = null } = found?.image ?? {};
    const image = { ...imported, start, ready };
    return this.register([reference], {
      project,
      source: reference,
      image,
      sizes: found?.sizes ?? {},
    });
  }

  /** In order of name. */
  async list(
    project: string,
    { limit, after = '' }: ParsedRequestOf<'template.list'>,
  ): Promise<ResultOf<'template.list'>> {
    const rest = (await this.all(project))
      .filter((each) => nameOf(each) > after)
      .sort((a, b) => (nameOf(a) < nameOf(b) ? -1 : 1));
    const templates: Template[] = [];
    let bytes = 0;
    for (const template of rest.slice(0, limit).map(describe)) {
      bytes += Buffer.byteLength(JSON.stringify(template));
      if (bytes > MAX_PAGE_BYTES && templates.length > 0) break;
      templates.push(template);
    }
    const more = rest.length > templates.length;
    return { templates, next: more ? (templates.at(-1)?.name ?? null) : null };
  }

  /** An image takes a name over from another image, but not from a snapshot or a built-in one. */
  async checkNames(project: string, names: string[]): Promise<void> {
    const builtIn = await this.builtIn();
    for (const name of names.map(plainName)) {
      const reserved = builtIn.some((each) => each.name === name);
      if (reserved || this.catalogue.findNamed(project, name)) throw taken(name);
    }
  }

  register(names: string[], content: ImageContent): Promise<ListedImage> {
    const [first = idOf(content), ...others] = names.map(plainName);
    return this.turns.run(content.project, async () => {
      await this.checkNames(content.project, names);
      for (const name of others) await this.images.put(name, content);
      return this.images.put(first, content);
    });
  }

  async tag(project: string, text: string, as: string): Promise<ListedImage> {
    const found = await this.get(project, text);
    if ('image' in found) {
      const { image, sizes, source, name } = found;
      return this.register([as], { project, image, sizes, source: source ?? name });
    }
    throw new OffshootError('unsupported', `"${text}" is a snapshot, and only images have tags`);
  }

  commitSnapshot(manifest: SnapshotManifest): Promise<void> {
    const { origin } = manifest;
    if (origin.kind !== 'named') return this.catalogue.commit(manifest);
    return this.turns.run(origin.project, () => {
      if (this.images.named(origin.project, origin.name)) throw taken(origin.name);
      return this.catalogue.commit(manifest);
    });
  }

  /** An image's id stands for all its names. Sandboxes keep the layers that they need. */
  delete({ project, operationId }: Caller, text: string): Promise<Template> {
    return this.turns.run(project, async () => {
      const snapshot = this.catalogue.deletedBy(operationId);
      const repeated = snapshot ? describe(snapshot) : this.deletedImages.get(operationId);
      if (repeated) return repeated;
      const found = await this.get(project, text);
      if (!('image' in found)) await this.catalogue.discard(found.id, operationId);
      else if (found.source === null) {
        throw new OffshootError(
          'permission_denied',
          `"${text}" is built in, and cannot be deleted`,
        );
      } else {
        const twins = this.images.withId(project, found.id);
        for (const entry of twins) {
          if (text === found.id || entry === found) await this.images.remove(entry);
        }
        this.deletedImages.set(operationId, describe(found));
      }
      return describe(found);
    });
  }

  /** `web:v9` must not pull a stranger's `web` when the project has its own. */
  private async refuseUnknownTag(project: string, text: string): Promise<void> {
    if (!isTaggedName(text)) return;
    const siblings = (await this.all(project))
      .map(nameOf)
      .filter((name) => isTaggedName(name) && withoutTag(name) === withoutTag(text));
    if (siblings.length === 0) return;
    const shown = siblings.sort().slice(0, TAGS_SHOWN).join(', ');
    throw unknown(text, `, only ${shown}; to pull an image of that name, give its registry too`);
  }

  private async all(project: string): Promise<Listed[]> {
    return [
      ...(await this.builtIn()),
      ...this.images.all(project),
      ...this.catalogue.named(project),
    ];
  }

  private async builtIn(): Promise<ListedImage[]> {
    const images = await this.bus.call(imageCacheCalls.builtIn, {});
    const unset = { source: null, createdAt: null, sizes: {} };
    return images.map(({ name, image }) => ({ id: name, name, image, ...unset }));
  }
}
