import { OffshootError } from '@offshoot/contracts';
import { bearerCheck } from '@offshoot/service';

const PROJECT = 'default';

/** Returns the project that an `Authorization` header may act for, or throws. */
export type Authenticate = (authorization: string | undefined) => string;

export function keyAuthenticator(apiKey: string): Authenticate {
  const allows = bearerCheck(apiKey);
  return (authorization) => {
    if (allows(authorization)) return PROJECT;
    const problem = authorization ? 'the API key is wrong' : 'the request has no API key';
    throw new OffshootError('unauthenticated', `${problem}; send "Authorization: Bearer KEY"`);
  };
}
