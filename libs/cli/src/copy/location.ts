export interface Location {
  /** The sandbox, or undefined for this machine. */
  id?: string;
  path: string;
}

/** `ID:PATH` is in a sandbox, unless it starts with a dot or has a slash before its first colon. */
export function parseLocation(text: string): Location {
  if (text === '') throw new Error('a path cannot be empty');
  const [, id, path] = /^([^./:][^/:]*):(.*)$/s.exec(text) ?? [];
  return id === undefined ? { path: text } : { id, path: path || '.' };
}
