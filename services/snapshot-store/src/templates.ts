import type { Bus } from '@offshoot/bus';
import {
  imageCacheCalls,
  OffshootError,
  type Caller,
  type ParsedRequestOf,
  type ResultOf,
  type SnapshotManifest,
  type Template,
} from '@offshoot/contracts';
import type { Catalogue } from './catalogue';

function ofSnapshot({ id, origin, shape, nodeId, createdAt }: SnapshotManifest): Template {
  const { name, sandboxId } = origin.kind === 'named' ? origin : { name: id, sandboxId: null };
  return { id, name, kind: 'snapshot', ...shape, sandboxId, nodeId, durability: 'node', createdAt };
}

function ofImage(name: string): Template {
  const unset = { vcpus: null, memoryMib: null, sandboxId: null, nodeId: null, durability: null };
  return { id: name, name, kind: 'image', ...unset, createdAt: null };
}

const unknown = (name: string) =>
  new OffshootError('not_found', `there is no template ${JSON.stringify(name)}`);

/** What a sandbox can be created from: a project's named snapshots, and image-cache's images. */
export class Templates {
  constructor(
    private readonly catalogue: Catalogue,
    private readonly bus: Bus,
  ) {}

  async resolve(project: string, name: string) {
    const snapshot = this.catalogue.findNamed(project, name);
    if (snapshot) return { snapshot };
    const image = await this.bus.call(imageCacheCalls.resolve, { name });
    if (!image) throw unknown(name);
    return { image };
  }

  async find(project: string, name: string): Promise<Template | null> {
    const snapshot = this.catalogue.findNamed(project, name);
    if (snapshot) return ofSnapshot(snapshot);
    return (await this.bus.call(imageCacheCalls.resolve, { name })) && ofImage(name);
  }

  /** In order of name. */
  async list(
    project: string,
    { limit, after = '' }: ParsedRequestOf<'template.list'>,
  ): Promise<ResultOf<'template.list'>> {
    const images = await this.bus.call(imageCacheCalls.names, {});
    const rest = [...images.map(ofImage), ...this.catalogue.named(project).map(ofSnapshot)]
      .filter(({ name }) => name > after)
      .sort((a, b) => (a.name < b.name ? -1 : 1));
    const templates = rest.slice(0, limit);
    return { templates, next: rest.length > limit ? (templates.at(-1)?.name ?? null) : null };
  }

  /** Sandboxes that were made from it keep the layers that they need. */
  async delete({ project, operationId }: Caller, name: string): Promise<Template> {
    const deleted = this.catalogue.deletedBy(operationId);
    if (deleted) return ofSnapshot(deleted);
    const template = await this.find(project, name);
    if (!template) throw unknown(name);
    if (template.kind === 'image') {
      throw new OffshootError('permission_denied', `"${name}" is built in, and cannot be deleted`);
    }
    await this.catalogue.discard(template.id, operationId);
    return template;
  }
}
