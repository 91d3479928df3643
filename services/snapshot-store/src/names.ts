import { hasCode, taggedName } from '@offshoot/contracts';
import { parseReference } from '@offshoot/oci';

export const isTaggedName = (text: string) => taggedName.safeParse(text).success;

/** The one spelling under which a name is kept. */
export const plainName = (text: string) =>
  isTaggedName(text) ? text.replace(/:latest$/, '') : text;

/** A bare word is never pulled, so that a mistyped name fails here and fetches nobody's image. */
export const looksLikeReference = (text: string) => /[/:@]/.test(text);

/** The canonical form of an image reference, or undefined if the text is none. */
export function referenceOf(text: string): string | undefined {
  try {
    return parseReference(text).canonical;
  } catch (error) {
    if (hasCode(error, 'invalid_request')) return undefined;
    throw error;
  }
}
