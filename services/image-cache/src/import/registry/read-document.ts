import { OffshootError } from '@offshoot/contracts';
import { collect } from '@offshoot/oci';
import type { Response } from './transport';

const DOCUMENT_TIMEOUT_MS = 120_000;

/** Reads and closes a small answer. The deadline is for a server that drips, and so never stalls. */
export async function readDocument(
  response: Response,
  maxBytes: number,
  what: string,
): Promise<Buffer> {
  let isLate = false;
  const timer = setTimeout(() => {
    isLate = true;
    response.close();
  }, DOCUMENT_TIMEOUT_MS);
  try {
    return await collect(response.body, maxBytes, what);
  } catch (error) {
    throw isLate
      ? new OffshootError('unavailable', `${response.url.host} is too slow to send ${what}`)
      : error;
  } finally {
    clearTimeout(timer);
    response.close();
  }
}
