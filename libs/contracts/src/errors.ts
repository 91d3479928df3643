import * as z from 'zod';

/** Every error code, with its HTTP status and whether the same request may succeed later. */
export const ERROR_CODES = {
  invalid_request: { status: 400, retryable: false },
  unauthenticated: { status: 401, retryable: false },
  permission_denied: { status: 403, retryable: false },
  quota_exceeded: { status: 403, retryable: false },
  not_found: { status: 404, retryable: false },
  already_exists: { status: 409, retryable: false },
  wrong_state: { status: 409, retryable: false },
  incompatible: { status: 409, retryable: false },
  sandbox_lost: { status: 410, retryable: false },
  too_large: { status: 413, retryable: false },
  idempotency_conflict: { status: 422, retryable: false },
  invalid_image: { status: 422, retryable: false },
  build_failed: { status: 422, retryable: false },
  invalid_reward: { status: 422, retryable: false },
  cancelled: { status: 409, retryable: false },
  limit_exceeded: { status: 429, retryable: true },
  internal: { status: 500, retryable: false },
  corrupt: { status: 500, retryable: false },
  unsupported: { status: 501, retryable: false },
  connection_refused: { status: 502, retryable: true },
  unavailable: { status: 503, retryable: true },
  no_capacity: { status: 503, retryable: true },
  no_space: { status: 507, retryable: false },
} as const;

export type ErrorCode = keyof typeof ERROR_CODES;

export const errorBody = z.object({
  /** Text rather than a closed list, so that a client survives codes that are added later. */
  code: z.string(),
  message: z.string(),
  retryable: z.boolean(),
});
export type ErrorBody = z.infer<typeof errorBody>;

/** An error whose code and message are safe to show a caller. `cause` is for the log only. */
export class OffshootError extends Error {
  override readonly name = 'OffshootError';
  readonly retryable: boolean;

  constructor(
    readonly code: ErrorCode,
    message: string,
    options: ErrorOptions & { retryable?: boolean } = {},
  ) {
    super(message, options);
    this.retryable = options.retryable ?? ERROR_CODES[code].retryable;
  }

  static fromBody({ code, message, retryable }: ErrorBody): OffshootError {
    const known = Object.hasOwn(ERROR_CODES, code) ? (code as ErrorCode) : 'internal';
    return new OffshootError(known, message, { retryable });
  }

  /** Anything unexpected becomes `internal`, with its details kept out of the message. */
  static from(error: unknown): OffshootError {
    if (error instanceof OffshootError) return error;
    return new OffshootError('internal', 'an internal error occurred; the service log has it', {
      cause: error,
    });
  }

  get status(): number {
    return ERROR_CODES[this.code].status;
  }

  toBody(): ErrorBody {
    return { code: this.code, message: this.message, retryable: this.retryable };
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is OffshootError {
  return error instanceof OffshootError && codes.includes(error.code);
}

/** For `catch`: gives undefined in place of an error with one of these codes. */
export const ignoring =
  (...codes: ErrorCode[]) =>
  (error: unknown): undefined => {
    if (!hasCode(error, ...codes)) throw error;
  };

/** Another project's thing gets these very words too, so that it cannot be told from one that is not there. */
export const noSuch = (kind: string, name: unknown) =>
  new OffshootError('not_found', `there is no ${kind} ${JSON.stringify(name)}`);

export const silenceOf = (nodeId: string) =>
  new OffshootError('unavailable', `node ${nodeId} is not answering`);
