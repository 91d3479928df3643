import { OffshootError } from '@offshoot/contracts';
import { printable, type Bytes } from '@offshoot/oci';
import { Agent, EnvHttpProxyAgent, request, type Dispatcher } from 'undici';
import type { Fence } from '../../fence';

const CONNECT_TIMEOUT_MS = 15_000;
const MAX_REDIRECTS = 10;
const REDIRECTS = [301, 302, 303, 307, 308];
const CERTIFICATE_FAULT = /CERT|UNABLE_TO_VERIFY|UNABLE_TO_GET_ISSUER|HOSTNAME_MISMATCH/;
const NOT_TLS = /^ERR_SSL_(WRONG_VERSION_NUMBER|PACKET_LENGTH_TOO_LONG)$/;

export interface TransportOptions {
  /** Holds `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`. */
  env: NodeJS.ProcessEnv;
  /** How long a server may be silent. */
  stallMs: number;
  /** Replaces the authorities that Node trusts. */
  ca?: string;
  fence?: Fence;
}

export interface Request {
  url: URL;
  headers?: Record<string, string>;
  /** Sent to `url`'s origin only, wherever redirects lead. */
  authorization?: string;
  /** Makes it a POST, which never leaves `url`'s origin. */
  form?: URLSearchParams;
  signal?: AbortSignal;
}

export interface Response {
  /** Where redirects led. Its query may be a secret. */
  url: URL;
  status: number;
  header(name: string): string | undefined;
  body: Bytes;
  /** Every response must be closed, read or not. */
  close(): void;
}

export class UntrustedError extends OffshootError {}

export const isLoopback = ({ hostname }: URL): boolean =>
  /^(localhost|127\.\d+\.\d+\.\d+|\[::1\])$/.test(hostname);

/** Says what failed by its code alone, since a library's own text and fields may hold a URL. */
function networkError(url: URL, error: unknown): OffshootError {
  if (error instanceof OffshootError) return error;
  const { code, name } = error as NodeJS.ErrnoException;
  const reason = printable(String(code ?? name), 60);
  if (CERTIFICATE_FAULT.test(reason)) {
    const message = `the certificate of ${url.host} is not trusted (${reason}); NODE_EXTRA_CA_CERTS can add its authority`;
    return new UntrustedError('unavailable', message, { retryable: false });
  }
  if (NOT_TLS.test(reason)) {
    const message = `${url.host} does not speak HTTPS; OFFSHOOT_INSECURE_REGISTRIES can allow plain HTTP`;
    return new OffshootError('unavailable', message, { retryable: false });
  }
  const problem = /^UND_ERR_(HEADERS|BODY)_TIMEOUT$/.test(reason)
    ? 'stalled'
    : /^(UND_ERR_SOCKET|ECONNRESET|UND_ERR_RES_CONTENT_LENGTH_MISMATCH)$/.test(reason)
      ? 'closed the connection'
      : `cannot be reached (${reason})`;
  return new OffshootError('unavailable', `${url.host} ${problem}`);
}

/** The address that a server at `from` points to, unless that would leave HTTPS. */
export function nextUrl(from: URL, location: string, what: string): URL {
  const url = URL.canParse(location, from.href) ? new URL(location, from) : undefined;
  if (url && (url.protocol === 'https:' || url.protocol === from.protocol)) return url;
  const where = url?.protocol === 'http:' ? 'plain HTTP' : 'an address that is not valid';
  throw new OffshootError('unavailable', `${from.host} ${what} ${where}, which is refused`, {
    retryable: false,
  });
}

/** HTTP with deadlines, proxies and careful redirects. */
export class Transport {
  private readonly direct: Dispatcher;
  private readonly proxied: Dispatcher;
  private readonly fence: Fence | undefined;

  constructor({ env, stallMs, ca, fence }: TransportOptions) {
    this.fence = fence;
    const connect = { timeout: CONNECT_TIMEOUT_MS, ca, ...(fence && { lookup: fence.lookup }) };
    const options = {
      connect,
      headersTimeout: stallMs,
      bodyTimeout: stallMs,
      autoSelectFamily: true,
    };
    const setting = (name: string) => (env[name] || env[name.toLowerCase()] || '').trim();
    // Like curl and Docker, take a proxy with no scheme for an HTTP one.
    const proxy = (name: string) => setting(name).replace(/^(?!\w+:\/\/)(?=.)/, 'http://');
    this.direct = new Agent(options);
    try {
      this.proxied = new EnvHttpProxyAgent({
        ...options,
        httpsProxy: proxy('HTTPS_PROXY'),
        httpProxy: proxy('HTTP_PROXY'),
        noProxy: setting('NO_PROXY'),
      });
    } catch {
      // The library's error quotes the URL, which may hold a password.
      throw new OffshootError(
        'invalid_request',
        "image-cache's HTTPS_PROXY or HTTP_PROXY is not the URL of a proxy",
      );
    }
  }

  /** Resolves with any answer but a redirect. */
  async send(first: Request): Promise<Response> {
    let { url } = first;
    for (let redirects = 0; ; redirects++) {
      const isHome = url.origin === first.url.origin;
      const response = await this.once({
        ...first,
        url,
        authorization: isHome ? first.authorization : undefined,
      });
      const location = REDIRECTS.includes(response.status) && response.header('location');
      if (!location) return response;
      response.close();
      url = nextUrl(url, location, 'redirects to');
      if (redirects === MAX_REDIRECTS || (first.form && url.origin !== first.url.origin)) {
        const problem = first.form
          ? 'redirects a login'
          : `redirects more than ${MAX_REDIRECTS} times`;
        throw new OffshootError('unavailable', `${first.url.host} ${problem}`, {
          retryable: false,
        });
      }
    }
  }

  private async once({ url, headers, authorization, form, signal }: Request): Promise<Response> {
    const fail = (error: unknown): never => {
      signal?.throwIfAborted();
      throw networkError(url, error);
    };
    this.fence?.require(url);
    const answer = await request(url, {
      dispatcher: isLoopback(url) ? this.direct : this.proxied,
      method: form ? 'POST' : 'GET',
      headers: {
        'user-agent': 'offshoot',
        ...headers,
        ...(authorization && { authorization }),
        ...(form && { 'content-type': 'application/x-www-form-urlencoded' }),
      },
      body: form?.toString(),
      signal,
    }).catch(fail);
    // A reader sees the same error, and without one it does not matter.
    answer.body.on('error', () => undefined);
    async function* body() {
      try {
        for await (const chunk of answer.body) yield chunk as Buffer;
      } catch (error) {
        fail(error);
      }
    }
    return {
      url,
      status: answer.statusCode,
      header: (name) => [answer.headers[name] ?? []].flat().join(', ') || undefined,
      body: body(),
      close: () => void answer.body.destroy(),
    };
  }
}
