import { PROXY_NAMES } from '@offshoot/contracts';

export const E2B_HEADERS = {
  sandboxHeader: PROXY_NAMES.e2bSandboxHeader,
  portHeader: 'e2b-sandbox-port',
  /** For a guest's own ports. */
  tokenHeader: 'e2b-traffic-access-token',
  /** For commands and files. */
  accessHeader: 'x-access-token',
  keyHeader: 'x-api-key',
};

/** Where E2B has its daemon in each guest. Here the gateway answers in its place. */
export const ENVD_PORT = '49983';
/** The SDKs turn features on by this number, and it is the lowest that has them all. */
export const ENVD_VERSION = '0.6.4';

/** E2B's `default` tag is our `latest`. */
export const ourTag = (tag: string) => (tag === 'default' ? 'latest' : tag);
export const ourName = (name: string) => name.replace(/:default$/, '');
