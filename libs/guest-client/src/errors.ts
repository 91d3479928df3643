/** The codes that an agent may answer with. */
export const AGENT_ERROR_CODES = [
  'not_found',
  'already_exists',
  'invalid_argument',
  'permission_denied',
  'no_space',
  'limit_exceeded',
  'wrong_state',
  'connection_refused',
  'internal',
] as const;

/**
 * The last three never come from a guest. `closed`: the client was closed. `unresponsive`: the
 * deadline passed, and the request may or may not have run. `protocol`: the reply made no sense.
 */
export type GuestErrorCode =
  (typeof AGENT_ERROR_CODES)[number] | 'closed' | 'unresponsive' | 'protocol';

/** Every failure of a call to a guest. */
export class GuestError extends Error {
  override readonly name = 'GuestError';
  readonly code: GuestErrorCode;

  constructor(code: GuestErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

export const isGuestError = (error: unknown, ...codes: GuestErrorCode[]): boolean =>
  error instanceof GuestError && codes.includes(error.code);
