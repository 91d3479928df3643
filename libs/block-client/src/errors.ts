export type BlockdErrorCode =
  'no_space' | 'corrupt' | 'not_found' | 'invalid' | 'io' | 'unavailable';

/** A failure that blockd reported or, with the code `unavailable`, its failure to answer. */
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
