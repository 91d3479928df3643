import {
  imageCacheCalls,
  MAX_PAGE_BYTES,
  mibOf,
  OffshootError,
  pinnedReference,
  withoutTag,
  type Caller,
  type ParsedRequestOf,
  type ResultOf,
  type Template,
} from '@offshoot/contracts';
import { isRecipe, type BuiltIn } from './built-in';
import { taken } from './catalogue';
import { describe, nameOf, type Listed, type ListedImage } from './describe';
import { idOf, imageKey, type ImageContent, type NamedImage } from './images';
import { isTaggedName, looksLikeReference, plainName, referenceOf } from './names';
import { NamesIndex } from './names-index';
import { deletionKey, encodeImage } from './objects';
import { inTurn, type Parts } from './parts';
import { retain } from './retain';

/** Of the records that a page is made from. */
const MAX_READ_BYTES = 8 * 2 ** 20;
const TAGS_SHOWN = 10;

const now = () => new Date().toISOString();
const unknown = (name: string, hint = '') =>
  new OffshootError('not_found', `there is no template ${JSON.stringify(name)}${hint}`);

/**
 * What a sandbox can be created from: named snapshots, a project's images, and built-in images.
 * A change goes to the bucket first and then to the index, in the project's turn.
 */
export class Templates {
  private readonly names: NamesIndex;

  constructor(
    private readonly parts: Parts,
    private readonly builtIn: BuiltIn,
  ) {
    this.names = new NamesIndex(parts.index);
  }

  /** By name, then id, then image reference. */
  async find(project: string, text: string): Promise<Listed | undefined> {
    const name = plainName(text);
    const { own, pulled } = await this.names.find(project, name, referenceOf(text));
    if (own) return own;
    const builtIn = await this.builtIn.find(name);
    return builtIn && !isRecipe(builtIn) ? builtIn : (pulled ?? builtIn);
  }

  async get(project: string, text: string): Promise<Listed> {
    const found = await this.find(project, text);
    if (!found) throw unknown(text);
    return found;
  }

  /**
   * Like `get`, but assembles a recipe that is new, and imports a reference that is new or whose
   * filesystem exceeds `diskMib`.
   */
  async resolve(project: string, text: string, diskMib?: number): Promise<Listed> {
    const found = await this.find(project, text);
    const reference = referenceOf(text);
    if (found && !('image' in found && found.name === reference))
      return this.builtIn.assembled(found);
    if (found && (diskMib ?? Infinity) >= mibOf(found.image.diskBytes)) return found;
    if (!found) await this.refuseUnknownTag(project, text);
    if (reference === undefined || !(found ?? looksLikeReference(text))) throw unknown(text);

    const imported = await this.parts.bus.call(imageCacheCalls.import, {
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
    const { named, cut } = await this.names.page(project, after, limit + 1, MAX_READ_BYTES);
    const last = cut ? named.at(-1) : undefined;
    const builtIn = (await this.builtIn.all()).filter(
      ({ name }) =>
        name > after &&
        (!last || name < nameOf(last)) &&
        !named.some((own) => nameOf(own) === name),
    );
    const rest = [...builtIn, ...named].sort((a, b) => (nameOf(a) < nameOf(b) ? -1 : 1));
    const templates: Template[] = [];
    let bytes = 0;
    for (const template of rest.slice(0, limit).map(describe)) {
      bytes += Buffer.byteLength(JSON.stringify(template));
      if (bytes > MAX_PAGE_BYTES && templates.length > 0) break;
      templates.push(template);
    }
    const more = cut || rest.length > templates.length;
    return { templates, next: more ? (templates.at(-1)?.name ?? null) : null };
  }

  /** An image takes a name over from another image, but not from a snapshot or from `base`. */
  async checkNames(project: string, names: string[]): Promise<void> {
    const reserved = (await this.builtIn.all()).filter((each) => !isRecipe(each));
    for (const name of names.map(plainName)) {
      const { own } = await this.names.find(project, name);
      if (reserved.some((each) => each.name === name) || (own && !('image' in own))) {
        throw taken(name);
      }
    }
  }

  register(names: string[], content: ImageContent): Promise<ListedImage> {
    const [first = idOf(content), ...others] = names.map(plainName);
    const digests = content.image.layers.map(({ digest }) => digest);
    return inTurn(this.parts, `project:${content.project}`, async (lost) => {
      await this.checkNames(content.project, names);
      await retain(this.parts, digests);
      for (const name of others) await this.put(name, content, lost);
      return this.put(first, content, lost);
    });
  }

  async tag(project: string, text: string, as: string): Promise<ListedImage> {
    const found = await this.builtIn.assembled(await this.get(project, text));
    if ('image' in found) {
      const { image, sizes, source, name } = found;
      return this.register([as], { project, image, sizes, source: source ?? name });
    }
    throw new OffshootError('unsupported', `"${text}" is a snapshot, and only images have tags`);
  }

  /** An image's id stands for all its names. Sandboxes keep the layers that they need. */
  delete({ project, operationId }: Caller, text: string): Promise<Template> {
    const { store } = this.parts;
    return inTurn(this.parts, `project:${project}`, async (lost) => {
      const repeated = await this.names.deletedBy(operationId);
      if (repeated) return repeated;
      const found = await this.get(project, text);
      let names: string[] = [];
      if (!('image' in found)) {
        await store.put(deletionKey(found.nodeId, found.id), Buffer.alloc(0));
      } else if (found.source === null) {
        const message = `"${text}" is built in, and cannot be deleted`;
        throw new OffshootError('permission_denied', message);
      } else {
        names = text === found.id ? await this.names.namesOfImage(project, text) : [found.name];
      }
      for (const name of names) {
        lost.throwIfAborted();
        await store.delete(imageKey(project, name));
      }
      await this.names.delete(project, operationId, describe(found), names);
      return describe(found);
    });
  }

  /** Points a name at an image. Doing so again changes nothing. */
  private async put(name: string, content: ImageContent, lost: AbortSignal): Promise<NamedImage> {
    const { store, index } = this.parts;
    const { project, source, image, sizes } = content;
    const [id, key] = [idOf(content), imageKey(project, name)];
    const { own } = await this.names.find(project, name);
    // It is written all the same: a deletion or a move that was cut short changed only the bucket.
    const entry: NamedImage =
      own && 'image' in own && own.id === id && own.name === name
        ? own
        : { version: 1, project, name, id, source, createdAt: now(), image, sizes };
    await index.command('HDEL', 'checked', key);
    lost.throwIfAborted();
    await store.put(key, encodeImage(entry));
    if (await this.names.putImage(entry)) return entry;
    // A snapshot's commit waits for no turn, so that it never waits for the object store.
    await store.delete(key);
    throw taken(name);
  }

  /** `web:v9` must not pull a stranger's `web` when the project has its own. */
  private async refuseUnknownTag(project: string, text: string): Promise<void> {
    if (!isTaggedName(text)) return;
    const name = withoutTag(text);
    const siblings = [
      ...(await this.builtIn.all()).map(nameOf),
      ...(await this.names.tagsOf(project, name, TAGS_SHOWN)),
    ].filter((each) => isTaggedName(each) && withoutTag(each) === name);
    if (siblings.length === 0) return;
    const shown = siblings.sort().slice(0, TAGS_SHOWN).join(', ');
    throw unknown(text, `, only ${shown}; to pull an image of that name, give its registry too`);
  }
}
