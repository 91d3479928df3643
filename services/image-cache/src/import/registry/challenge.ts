export interface Challenge {
  /** In lower case, as are the names of `parameters`. */
  scheme: string;
  parameters: Map<string, string>;
}

/** A word, and perhaps `=` and a value that is quoted or runs to the next comma or space. */
const PART = /([^\s,="]+)(?:\s?=\s?(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?/g;

/** The challenges of a `WWW-Authenticate` header. */
export function parseChallenges(header: string): Challenge[] {
  const challenges: Challenge[] = [];
  for (const [, word = '', quoted, bare] of header.matchAll(PART)) {
    const value = quoted?.replace(/\\(.)/g, '$1') ?? bare;
    if (value === undefined) challenges.push({ scheme: word.toLowerCase(), parameters: new Map() });
    else challenges.at(-1)?.parameters.set(word.toLowerCase(), value);
  }
  return challenges;
}
