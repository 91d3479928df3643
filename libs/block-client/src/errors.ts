export const BLOCKD_ERROR_CODES = [
  'no_space',
  'corrupt',
  'not_found',
  'invalid',
  'io',
  'unavailable',
] as const;
export type BlockdErrorCode = (typeof BLOCKD_ERROR_CODES)[number];

/** A failure of blockd's. `unavailable` means that it, or the supplier of a blob, did not answer. */
export class BlockdError extends Error {
  override readonly name = 'BlockdError';

  constructor(
    readonly code: BlockdErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}
