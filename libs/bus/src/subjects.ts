import { INTERNAL_PREFIX, type Call } from '@offshoot/contracts';

const INBOX_PREFIX = `${INTERNAL_PREFIX}inbox.`;

const inbox = (user = 'anonymous') => `${INBOX_PREFIX}${user.replace(/[^\w-]/g, '_')}`;

/** Where a NATS user hears from other services, and where from JetStream. */
export const callInbox = (user?: string) => `${inbox(user)}.calls`;
export const streamInbox = (user?: string) => `${inbox(user)}.streams`;

/** A caller picks where its reply goes, and must not aim a service's rights at anything else. */
export const isInbox = (subject: string) =>
  subject.startsWith('_INBOX.') ||
  (subject.startsWith(INBOX_PREFIX) && subject.split('.')[3] === 'calls');

export const broadcastSubject = ({ name }: Pick<Call, 'name'>, service = 'all') =>
  `${INTERNAL_PREFIX}each.${name}.${service}`;
