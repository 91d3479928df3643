import { nameOfUpload, taggedName, type RegistryAuths } from '@offshoot/contracts';
import { dockerAuth, isLocalSource, parseReference, readLocalImage } from '@offshoot/oci';
import { hasCode, type Client, type RequestOf, type Template } from '@offshoot/sdk';
import { Attendant } from './attendant';

export type PullOptions = Omit<RequestOf<'template.pull'>, 'image' | 'upload'>;

/** The user's Docker logins for these registries. A broken one must not stop a public pull. */
export async function authsFor(
  attendant: Attendant,
  registries: Iterable<string>,
): Promise<RegistryAuths> {
  const auths: RegistryAuths = {};
  for (const registry of new Set(registries)) {
    try {
      const auth = await attendant.interruptible(dockerAuth(registry, process.env));
      if (auth) auths[registry] = auth;
    } catch (error) {
      attendant.signal.throwIfAborted();
      attendant.display.line(`going on with no login for ${registry}: ${(error as Error).message}`);
    }
  }
  return auths;
}

export async function findTemplate(client: Client, name: string, signal?: AbortSignal) {
  return client.call('template.get', { name }, { signal }).catch((error: unknown) => {
    if (hasCode(error, 'not_found')) return null;
    throw error;
  });
}

/** Reads a local image, and gives `work` its manifest's digest and the means to upload it. */
async function withLocalImage<T>(
  attendant: Attendant,
  source: string,
  work: (upload: string, send: () => Promise<void>) => Promise<T>,
): Promise<T> {
  const reading = { id: source, label: `read ${source}`, doneBytes: 0, totalBytes: null };
  attendant.display.bars(reading.label, [{ ...reading, state: 'running' }]);
  const image = await attendant
    .interruptible(readLocalImage(source))
    .finally(() => attendant.display.bars(reading.label, []));
  try {
    return await work(image.manifest, () => attendant.upload(`upload ${source}`, image.blobs));
  } finally {
    await image.close();
  }
}

/** The request that pulls `source`. A local image is uploaded for it. */
export async function pullRequest(
  attendant: Attendant,
  source: string,
  options: PullOptions,
): Promise<RequestOf<'template.pull'>> {
  if (!isLocalSource(source)) {
    const auths = await authsFor(attendant, [parseReference(source).registry]);
    return { ...options, image: source, auths };
  }
  return withLocalImage(attendant, source, async (upload, send) => {
    await send();
    return { ...options, upload };
  });
}

/** The template of a local image, which is pulled unless an earlier pull has left one. */
export function localTemplate(
  attendant: Attendant,
  source: string,
  diskMib: number | undefined,
): Promise<{ template: Template; imported: boolean }> {
  const { client, signal } = attendant;
  return withLocalImage(attendant, source, async (upload, send) => {
    const found = await findTemplate(client, nameOfUpload(upload), signal);
    if (found && found.diskMib <= (diskMib ?? Infinity))
      return { template: found, imported: false };
    await send();
    const template = await attendant.make((options) =>
      client.call('template.pull', { upload, diskMib }, options),
    );
    return { template, imported: true };
  });
}

/** Whether `text` is a mistyped tag of a template, which must not pull a stranger's image. */
async function isUnknownTag(client: Client, text: string): Promise<boolean> {
  if (!taggedName.safeParse(text).success) return false;
  const name = text.replace(/:.*/, '');
  const { templates } = await client.call('template.list', { after: `${name}:`, limit: 1 });
  if (templates[0]?.name.startsWith(`${name}:`)) return true;
  return (await findTemplate(client, name))?.name === name;
}

/** An image that goes by its reference is imported again for a smaller disk, which needs the login. */
function mayNeedImport(found: Template, text: string, diskMib = Infinity): boolean {
  return found.name.includes('/') && text !== found.id && diskMib < found.diskMib;
}

/** What to create a sandbox from. An image that is new is pulled first, with the user's login. */
export async function obtainTemplate(
  client: Client,
  text: string,
  diskMib: number | undefined,
): Promise<string> {
  if (isLocalSource(text)) {
    const pulled = await Attendant.during(client, (each) => localTemplate(each, text, diskMib));
    return pulled.template.name;
  }
  const found = await findTemplate(client, text);
  if (found ? !mayNeedImport(found, text, diskMib) : await isUnknownTag(client, text)) return text;
  await Attendant.during(client, async (attendant) => {
    const auths = await authsFor(attendant, [parseReference(text).registry]);
    // Unlike a pull, a prepare does not make this sandbox's sizes the template's.
    const request = { images: [text], boot: false, diskMib, auths };
    await attendant.run((options) => client.call('template.prepare', request, options));
  });
  return text;
}
