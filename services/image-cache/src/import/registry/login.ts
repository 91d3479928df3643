import { OffshootError, type RegistryAuth } from '@offshoot/contracts';
import { parseJson, printable } from '@offshoot/oci';
import * as z from 'zod';
import { parseChallenges } from './challenge';
import { passingFailure } from './patience';
import { readDocument } from './read-document';
import { nextUrl, type Response, type Transport } from './transport';

const MAX_TOKEN_ANSWER_BYTES = 256 * 1024;
const DEFAULT_LIFETIME_S = 60;
/** A token is replaced before it expires, so that a request seldom fails for its age. */
const USED_SHARE_OF_LIFETIME = 0.9;
const CLIENT_ID = 'offshoot';

const token = z
  .string()
  .regex(/^[!-~]*$/, 'must be printable ASCII')
  .nullish();
const tokenAnswer = z.object({
  token,
  access_token: token,
  refresh_token: z.string().nullish(),
  expires_in: z.coerce.number().positive().catch(DEFAULT_LIFETIME_S),
});

/** How the registry wants to be asked: by a password, or by a token from `realm`. */
type Method = { realm?: undefined } | { realm: URL; service: string | undefined; scopes: string[] };

interface Grant {
  authorization: string;
  staleAtMs: number;
}

const basic = ({ username, password }: { username: string; password: string }) =>
  `Basic ${Buffer.from(`${username}:${password}`).toString('base64')}`;

/** The right to pull from one repository. Nothing is sent until the registry has asked for it. */
export class Login {
  private method: Method | undefined;
  private grant: Grant | undefined;
  private renewal: Promise<string> | undefined;
  private auth: RegistryAuth | undefined;
  /** Why there is no `auth`, if looking for it failed. A public image needs none. */
  private lookupError: OffshootError | undefined;
  /** A server may replace the refresh token `of` with each use. */
  private rotated: { of: string; token: string } | undefined;

  constructor(
    private readonly transport: Transport,
    private readonly name: { registry: string; repository: string },
    private readonly credentials: () => Promise<RegistryAuth | undefined>,
  ) {}

  /** The header for the next request. Callers share one renewal. */
  async authorization(): Promise<string | undefined> {
    if (!this.method) return undefined;
    if (this.grant && performance.now() < this.grant.staleAtMs) return this.grant.authorization;
    return (this.renewal ??= this.obtain(this.method)
      .then((grant) => (this.grant = grant).authorization)
      .finally(() => (this.renewal = undefined)));
  }

  /** Takes note of a 401 to a request that carried `used`. */
  challenged(response: Response, used: string | undefined): void {
    if (this.grant?.authorization === used) this.grant = undefined;
    const challenges = parseChallenges(response.header('www-authenticate') ?? '');
    const bearer = challenges.find(({ scheme }) => scheme === 'bearer')?.parameters;
    const realm = bearer?.get('realm');
    if (bearer && realm) {
      const asked = bearer.get('scope')?.split(' ').filter(Boolean) ?? [];
      this.method = {
        realm: nextUrl(response.url, realm, 'sends logins to'),
        service: bearer.get('service'),
        scopes: asked.length > 0 ? asked : [`repository:${this.name.repository}:pull`],
      };
    } else if (challenges.some(({ scheme }) => scheme === 'basic')) {
      this.method = {};
    } else if (challenges[0]) {
      const scheme = printable(challenges[0].scheme, 30);
      throw new OffshootError(
        'permission_denied',
        `${this.name.registry} asks for "${scheme}" authentication, and only basic and token are known`,
      );
    }
  }

  /** The error for a refusal. The next request starts afresh, since a login may have changed. */
  refused(detail = ''): OffshootError {
    const { registry, repository } = this.name;
    this.method = this.grant = undefined;
    return (
      this.lookupError ??
      new OffshootError(
        'permission_denied',
        this.auth
          ? `${registry} refuses the credentials for ${repository}, or has no such repository${detail}`
          : `${registry} needs credentials for ${repository}, or has no such repository; try \`docker login ${registry}\`${detail}`,
      )
    );
  }

  /** A server's text, without any secret that it repeats. */
  redact(text: string, used: string | undefined): string {
    const { auth } = this;
    const secret = auth && ('password' in auth ? auth.password : auth.identityToken);
    return [used?.split(' ')[1], secret, this.rotated?.token].reduce<string>(
      (rest, each) => (each ? rest.replaceAll(each, '…') : rest),
      text,
    );
  }

  private async obtain(method: Method): Promise<Grant> {
    this.lookupError = undefined;
    const auth = (this.auth = await this.credentials().catch((error: unknown) => {
      if (!(error instanceof OffshootError)) throw error;
      this.lookupError = error;
      return undefined;
    }));
    const pair = auth && 'password' in auth ? auth : undefined;
    if (!method.realm) {
      if (!pair) throw this.refused();
      return { authorization: basic(pair), staleAtMs: Infinity };
    }

    const { realm, service, scopes } = method;
    const post = (fields: Record<string, string>) => {
      const common = { client_id: CLIENT_ID, ...(service && { service }), scope: scopes.join(' ') };
      return this.transport.send({
        url: realm,
        form: new URLSearchParams({ ...fields, ...common }),
      });
    };
    if (auth && 'identityToken' in auth) {
      const of = auth.identityToken;
      const current = this.rotated?.of === of ? this.rotated.token : of;
      return this.accept(await post({ grant_type: 'refresh_token', refresh_token: current }), of);
    }
    const url = new URL(realm);
    if (service) url.searchParams.set('service', service);
    for (const scope of scopes) url.searchParams.append('scope', scope);
    if (pair) url.searchParams.set('account', pair.username);
    const response = await this.transport.send({ url, authorization: pair && basic(pair) });
    if (!pair || ![404, 405].includes(response.status)) return this.accept(response);
    response.close();
    return this.accept(await post({ grant_type: 'password', ...pair }));
  }

  /** A token server's own words are never passed on. */
  private async accept(response: Response, identityToken?: string): Promise<Grant> {
    if (response.status !== 200) {
      response.close();
      throw (
        passingFailure(response) ??
        this.refused(` (${response.url.host} answered with status ${response.status})`)
      );
    }
    const what = `the token from ${response.url.host}`;
    const bytes = await readDocument(response, MAX_TOKEN_ANSWER_BYTES, what);
    const answer = parseJson(bytes, tokenAnswer, what, 'permission_denied');
    const granted = answer.token || answer.access_token;
    if (!granted) throw this.refused(` (${response.url.host} gave no token)`);
    if (identityToken && answer.refresh_token)
      this.rotated = { of: identityToken, token: answer.refresh_token };
    return {
      authorization: `Bearer ${granted}`,
      staleAtMs: performance.now() + answer.expires_in * 1000 * USED_SHARE_OF_LIFETIME,
    };
  }
}
