/** OpenSSL's verdicts on a certificate, and on an answer that is not TLS. */
const REFUSALS = /CERT|^(ERR_SSL_|UNABLE_TO_|INVALID_(CA|PURPOSE)$|EPROTO$)/;

/** Whether a connection failed because the other side cannot be trusted. A retry will not help. */
export const isTlsRefusal = (error: unknown): boolean =>
  REFUSALS.test(String((error as { code?: unknown } | undefined)?.code));
