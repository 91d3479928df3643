import { OffshootError } from '@offshoot/contracts';

/** The S3 error code of an answer; else the system's code for a connection that failed. */
export function codeOf(error: unknown): string {
  const { name, code } = error as NodeJS.ErrnoException;
  return code ?? name;
}

const statusOf = (error: unknown) =>
  (error as { $metadata?: { httpStatusCode?: number } }).$metadata?.httpStatusCode;

const FULL = /StorageFull|QuotaExceeded|InsufficientCapacity/;
const DAMAGED = /BadDigest|ChecksumMismatch|SHA256Mismatch/;
/** Refusals that say nothing against the request. The SDK corrects its clock from the answer. */
const PASSING =
  /^(RequestTimeout|IncompleteBody|RequestTimeTooSkewed|OperationAborted|ConditionalRequestConflict|ExpiredToken)$/;
const UNTRUSTED = /CERT|SELF_SIGNED|UNABLE_TO_VERIFY|^EPROTO$|^ERR_SSL/;

const HINTS: Record<string, string> = {
  NoSuchBucket: 'there is no such bucket; create it, or correct OFFSHOOT_STORE_URL',
  InvalidAccessKeyId: 'AWS_ACCESS_KEY_ID is not known there',
  SignatureDoesNotMatch: 'AWS_SECRET_ACCESS_KEY is wrong',
  AccessDenied: 'these credentials may not do that',
  CredentialsProviderError: 'no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY',
  PermanentRedirect: 'the bucket is in another region; correct AWS_REGION',
  AuthorizationHeaderMalformed: 'the bucket is in another region; correct AWS_REGION',
};

/**
 * Says what a failed request means, and whether to send it again at once. S3's errors quote the
 * access key and the signed request, so only their code is kept, even for the log.
 */
export function explain(error: unknown, place: string): { failure: OffshootError; again: boolean } {
  const [code, status] = [codeOf(error), statusOf(error)];
  const detail = [
    /^(Error|Unknown)$/.test(code) ? '' : code.slice(0, 60),
    status && `HTTP ${status}`,
  ]
    .filter(Boolean)
    .join(', ');
  const verdict = (kind: OffshootError['code'], text: string, again: boolean) => ({
    failure: new OffshootError(kind, `${place}: ${text}${detail && ` (${detail})`}`, {
      retryable: kind === 'unavailable' && again,
    }),
    again,
  });
  if (FULL.test(code) || status === 507) return verdict('no_space', 'the store is full', false);
  if (DAMAGED.test(code)) return verdict('corrupt', 'bytes do not match their checksum', true);
  if (PASSING.test(code)) return verdict('unavailable', 'the request failed', true);
  if (status === 401 || status === 403 || code === 'CredentialsProviderError') {
    return verdict('permission_denied', HINTS[code] ?? 'access was refused', false);
  }
  if (UNTRUSTED.test(code)) {
    const hint = 'TLS failed; check the endpoint, and name a private CA in NODE_EXTRA_CA_CERTS';
    return verdict('unavailable', hint, false);
  }
  if (!status) return verdict('unavailable', 'no whole answer came', true);
  // With 200, the body broke off or held an error.
  if (status < 300 || status >= 500 || status === 408 || status === 429) {
    return verdict('unavailable', 'the request failed', true);
  }
  return verdict('unavailable', HINTS[code] ?? 'refused; is this an S3 endpoint?', false);
}
