import { posix } from 'node:path';
import { OffshootError, type RegistryAuths, type RequestOf } from '@offshoot/contracts';
import { parseReference } from '@offshoot/oci';
import * as z from 'zod';
import { unsupported } from '../failures';
import { ourName } from '../wire';

type Step = NonNullable<RequestOf<'template.build'>['steps']>[number];

const READY_TIMEOUT_MS = 600_000;
const DEFAULT_IMAGE = 'e2bdev/base';

/** E2B's images all have this account, and its SDKs take it for granted. */
const ADD_USER = `id user >/dev/null 2>&1 || useradd -m -s /bin/bash user || adduser -D user
mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user && chmod 440 /etc/sudoers.d/user`;
const AS_USER: Step[] = [
  { type: 'run', command: ADD_USER, user: 'root' },
  { type: 'user', user: 'user' },
  { type: 'workdir', path: '/home/user' },
];

const registry = z.discriminatedUnion('type', [
  z.strictObject({ type: z.literal('registry'), username: z.string(), password: z.string() }),
  z.strictObject({ type: z.literal('gcp'), serviceAccountJson: z.string() }),
  z.looseObject({ type: z.literal('aws') }),
]);

/** The SDKs put notes of their own in a step. */
const e2bStep = z.object({
  type: z
    .string()
    .toUpperCase()
    .pipe(z.enum(['COPY', 'RUN', 'ENV', 'WORKDIR', 'USER'])),
  args: z.array(z.string()).default([]),
  force: z.boolean().default(false),
  filesHash: z.string().optional(),
});

export const recipe = z.strictObject({
  fromImage: z.string().optional(),
  fromTemplate: z.string().optional(),
  fromImageRegistry: registry.optional(),
  steps: z.array(e2bStep).default([]),
  startCmd: z.string().optional(),
  readyCmd: z.string().optional(),
  force: z.boolean().default(false),
});
type Recipe = z.output<typeof recipe>;

function authsOf({ fromImage, fromImageRegistry: login }: Recipe): RegistryAuths | undefined {
  if (!login) return undefined;
  if (login.type === 'aws') {
    const advice = 'log in as "AWS", with the password of `aws ecr get-login-password`';
    throw unsupported('fromImageRegistry of the type "aws"', advice);
  }
  const auth =
    login.type === 'gcp'
      ? { username: '_json_key', password: login.serviceAccountJson }
      : { username: login.username, password: login.password };
  return { [parseReference(fromImage ?? '').registry]: auth };
}

/**
 * The SDK has matched a glob already, by rules of its own, and uploaded only what matched. So the
 * folder above the glob is copied, unless a file is being given a name, as in `*.jar` to `app.jar`.
 */
function sourceOf(source: string, destination: string): string {
  const renames = !source.endsWith('*') && !destination.endsWith('/') && posix.extname(destination);
  const parts = source.split('/');
  const firstWild = parts.findIndex((part) => /[*?[{]/.test(part));
  return firstWild < 0 || renames ? source : parts.slice(0, firstWild).join('/') || '.';
}

/** `contexts` has the digest of each COPY's upload, by its hash. */
function stepsOf({ steps }: Recipe, contexts: Map<string, string>): Step[] {
  let user = 'user';
  return steps.map(({ type, args, force: noCache, filesHash = '' }, index): Step => {
    const wrong = (why: string) =>
      new OffshootError('invalid_request', `step ${index + 1}: ${why}`);
    const [first = '', second = '', owner, mode] = args;
    switch (type) {
      case 'RUN':
        return {
          type: 'run',
          command: ['/bin/bash', '-c', first],
          user: second || undefined,
          noCache,
        };
      case 'WORKDIR':
        return { type: 'workdir', path: first, noCache };
      case 'USER':
        user = first;
        return { type: 'user', user, noCache };
      case 'ENV': {
        if (args.length % 2 !== 0) throw wrong('ENV takes pairs of a name and a value');
        const pairs = args.flatMap((name, at) =>
          at % 2 === 0 ? [[name, args[at + 1] ?? ''] as const] : [],
        );
        return { type: 'env', env: Object.fromEntries(pairs), expand: true, noCache };
      }
      case 'COPY': {
        const context = contexts.get(filesHash);
        if (context === undefined) throw wrong('its files were not uploaded');
        if (mode && !/^[0-7]{1,5}$/.test(mode)) throw wrong('its mode must be octal');
        return {
          type: 'copy',
          sources: [sourceOf(first, second)],
          destination: second,
          context,
          noCache,
          owner: owner || user,
          mode: mode ? Number.parseInt(mode, 8) : undefined,
        };
      }
    }
  });
}

/** Our request for an E2B build, and how many steps of our own come before the caller's. */
export function buildOf(given: Recipe, contexts: Map<string, string>) {
  const { fromImage = DEFAULT_IMAGE, fromTemplate, startCmd, readyCmd } = given;
  const template = fromTemplate || (fromImage === DEFAULT_IMAGE ? 'base' : undefined);
  const own = template ? [] : AS_USER;
  return {
    ownSteps: own.length,
    request: {
      ...(template ? { from: ourName(template), inherit: true as const } : { from: fromImage }),
      steps: [...own, ...stepsOf(given, contexts)],
      noCache: given.force,
      auths: authsOf(given),
      start: startCmd || undefined,
      ...(readyCmd && { ready: readyCmd, readyTimeoutMs: READY_TIMEOUT_MS }),
    },
  };
}
