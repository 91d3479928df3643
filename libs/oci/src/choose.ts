import { OffshootError } from '@offshoot/contracts';
import { printable } from './json';
import { parseReference } from './reference';

const MAX_NAMES_SHOWN = 20;

/** One of the images in a layout or an archive. */
export interface Choice {
  digest: string;
  /** The fullest first. */
  names: string[];
}

function canonical(name: string): string {
  try {
    return parseReference(name).canonical;
  } catch {
    // A layout's names need not be references, and then only their own spelling matches.
    return name;
  }
}

function listOf(choices: Choice[]): string {
  const names = [...new Set(choices.map(({ names, digest }) => printable(names[0] ?? digest)))];
  const more = names.length - MAX_NAMES_SHOWN;
  return names.slice(0, MAX_NAMES_SHOWN).join(', ') + (more > 0 ? ` and ${more} more` : '');
}

/**
 * What `ref` names, or with no `ref` the only image. Several come back if they are the platforms
 * of one image, which `isOneImage` decides.
 */
export function choose<T extends Choice>(
  choices: T[],
  ref: string | undefined,
  name: string,
  isOneImage: (several: T[]) => boolean = () => false,
): [T, ...T[]] {
  if (choices.length === 0) throw new OffshootError('invalid_image', `${name} holds no image`);
  let matches = choices;
  if (ref !== undefined) {
    const tests = [
      (each: string) => each === ref,
      (each: string) => canonical(each) === canonical(ref),
      (each: string) => each.endsWith(`:${ref}`),
    ];
    const byTest = tests.map((test) =>
      choices.filter(({ names, digest }) => digest === ref || names.some(test)),
    );
    matches = byTest.find((found) => found.length > 0) ?? [];
  }
  const [first, ...rest] = matches;
  if (!first) {
    throw new OffshootError(
      'not_found',
      `${name} has no image ${JSON.stringify(ref)}; it has ${listOf(choices)}`,
    );
  }
  if (rest.every(({ digest }) => digest === first.digest)) return [first];
  if (isOneImage(matches)) return [first, ...rest];
  // Images that share a name can only be told apart by their digests.
  const distinct = new Set(matches.map(({ names }) => names[0])).size > 1;
  const list = listOf(distinct ? matches : matches.map(({ digest }) => ({ digest, names: [] })));
  throw new OffshootError(
    'invalid_request',
    `${name} holds several images; add ":" and one of ${list}`,
  );
}
