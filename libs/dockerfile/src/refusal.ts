import { OffshootError } from '@offshoot/contracts';

const MAX_QUOTED_LENGTH = 120;

export const refusal = (message: string) => new OffshootError('invalid_request', message);

/** A user's text, made short and safe for a message. */
export const quoted = (text: string) =>
  JSON.stringify(text.length > MAX_QUOTED_LENGTH ? `${text.slice(0, MAX_QUOTED_LENGTH)}…` : text);

/** The same failure, with its place in front, such as `line 3`. An unexpected one stays as it is. */
export function located(where: string, error: unknown): unknown {
  if (!(error instanceof OffshootError)) return error;
  const { code, message, retryable, cause } = error;
  return new OffshootError(code, `${where}: ${message}`, { retryable, cause });
}

/** Runs `work`, and says where it was if it fails. */
export function at<T>(where: string, work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw located(where, error);
  }
}
