import {
  broadcastSubject,
  callInbox,
  DEFAULT_PROJECT,
  EVENT_STREAM,
  EVENT_SUBJECT_PREFIX,
  INTERNAL_PREFIX,
  internalSubject,
  streamInbox,
  SUBJECT_PREFIX,
  type Call,
  type Owner,
} from '@offshoot/contracts';
import { RIGHTS } from './rights';

export type Service = Owner;
export const SERVICES = Object.keys(RIGHTS) as Service[];

/** The user `vm-host` may be any node. */
export const nodeUser = (nodeId: string) => `vm-host.${nodeId}`;
/** The user `client` is the default project's. */
export const clientUser = (project: string) => `client-${project}`;
const projectOf = (user: string) => /^client-(.+)/.exec(user)?.[1] ?? DEFAULT_PROJECT;
export const clientInbox = (user: string) => `_INBOX_${user}`;
export const ownerOf = ({ name }: Call) => name.split('.')[0];

interface Subjects {
  publish: string[];
  subscribe: string[];
}

const openStream = (stream: string) => [
  '$JS.API.INFO',
  ...['INFO', 'CREATE', 'UPDATE'].map((verb) => `$JS.API.STREAM.${verb}.${stream}`),
];

/** Servers differ in how they spell the making of a consumer, and an acknowledgement. */
const consume = (stream: string, name: string) => [
  ...['CREATE', 'DURABLE.CREATE', 'INFO', 'MSG.NEXT'].map(
    (verb) => `$JS.API.CONSUMER.${verb}.${stream}.${name}`,
  ),
  `$JS.API.STREAM.MSG.GET.${stream}`,
  `$JS.ACK.${stream}.${name}.>`,
  `$JS.ACK.*.*.${stream}.${name}.>`,
];

const useBucket = (bucket: string, stream = `KV_${bucket}`) => [
  ...openStream(stream),
  `$KV.${bucket}.>`,
  `$JS.API.STREAM.MSG.GET.${stream}`,
  `$JS.API.DIRECT.GET.${stream}.>`,
  `$JS.API.CONSUMER.CREATE.${stream}`,
  `$JS.API.CONSUMER.*.${stream}.>`,
  `$JS.FC.${stream}.>`,
  `$JS.FC.*.*.${stream}.>`,
];

function streamSubjects(service: Service, user: string): Subjects {
  const { events, buckets = [] } = RIGHTS[service];
  if (events === 'watches') return { publish: [], subscribe: [`${EVENT_SUBJECT_PREFIX}>`] };
  const publish = buckets.flatMap((bucket) => useBucket(bucket));
  if (events) publish.push(...openStream(EVENT_STREAM));
  if (events === 'publishes') publish.push(`${EVENT_SUBJECT_PREFIX}>`);
  if (events === 'consumes') publish.push(...consume(EVENT_STREAM, service));
  return { publish, subscribe: publish.length > 0 ? [`${streamInbox(user)}.>`] : [] };
}

/**
 * Replies go by name to the inboxes of those that may call. NATS's `allow_responses` would let a
 * caller choose any subject, forgets a call at a reconnection, and must hold each for its longest.
 */
function callSubjects(service: Service, user: string): Subjects {
  const { calls, broadcasts = [] } = RIGHTS[service];
  const callers = SERVICES.filter(
    (other) =>
      RIGHTS[other].broadcasts || RIGHTS[other].calls.some((call) => ownerOf(call) === service),
  );
  const heard = SERVICES.flatMap((other) => RIGHTS[other].broadcasts ?? []);
  return {
    publish: [
      ...calls.flatMap((call) => [
        internalSubject(call, '*'),
        ...(ownerOf(call) === 'vm-host' ? [] : [internalSubject(call)]),
      ]),
      ...broadcasts.map((call) => broadcastSubject(call, '*')),
      ...callers.map((caller) => `${callInbox(caller)}.>`),
    ],
    subscribe: [
      `${callInbox(user)}.>`,
      ...heard.flatMap((call) => [broadcastSubject(call), broadcastSubject(call, service)]),
    ],
  };
}

function ownSubjects(service: Service, nodeId: string, clients: string[]): Subjects {
  if (service === 'vm-host') {
    const verbs = ['*', '*.*', '*.*.*'];
    const subscribe = verbs.map((verb) => `${INTERNAL_PREFIX}vm-host.${verb}.${nodeId}`);
    return { publish: [], subscribe };
  }
  const own = [`${INTERNAL_PREFIX}${service}.>`, `${INTERNAL_PREFIX}each.${service}.>`];
  const answers = service === 'gateway' ? clients.map((user) => `${clientInbox(user)}.>`) : [];
  return {
    publish: [...own, `${callInbox(service)}.>`, ...answers],
    subscribe: [...own, ...(service === 'gateway' ? [`${SUBJECT_PREFIX}>`] : [])],
  };
}

function subjectsOf(user: string, clients: string[]): Subjects[] {
  if (clients.includes(user)) {
    const subscribe = [`${clientInbox(user)}.>`, `${EVENT_SUBJECT_PREFIX}${projectOf(user)}.>`];
    return [{ publish: [`${SUBJECT_PREFIX}>`], subscribe }];
  }
  const [service, nodeId = '*'] = user.split('.') as [Service, string?];
  return [
    ownSubjects(service, nodeId, clients),
    callSubjects(service, user),
    streamSubjects(service, user),
  ];
}

/**
 * nats-server's `authorization` block, from each user's password. A user is named after its service
 * or by `nodeUser`. Any other is a platform's, and reaches only the public subjects.
 */
export function natsAuthorization(passwords: Record<string, string>) {
  const isService = (user: string) => SERVICES.includes(user.split('.')[0] as Service);
  const clients = Object.keys(passwords).filter((user) => !isService(user));
  const users = Object.entries(passwords).map(([user, password]) => {
    const all = subjectsOf(user, clients);
    const allow = (way: keyof Subjects) => ({ allow: [...new Set(all.flatMap((of) => of[way]))] });
    const permissions = { publish: allow('publish'), subscribe: allow('subscribe') };
    return { user, password, permissions };
  });
  return { users, timeout: 30 };
}
