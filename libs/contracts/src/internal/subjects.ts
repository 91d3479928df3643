import { INTERNAL_PREFIX, type Call } from './call';

const CALL_INBOXES = `${INTERNAL_PREFIX}replies.`;

/** A dot stays, so that one wildcard can cover the users `vm-host.NODE`. */
const tokens = (user = 'anonymous') => user.replace(/[^\w.-]|^\.|\.(?=\.|$)/g, '_');

/** Where a NATS user hears from other services, and where from JetStream. */
export const callInbox = (user?: string) => `${CALL_INBOXES}${tokens(user)}`;
export const streamInbox = (user?: string) => `${INTERNAL_PREFIX}streams.${tokens(user)}`;

/**
 * A caller picks where its reply goes, and must not aim a service's rights at anything else.
 * Earlier releases use `_INBOX`.
 */
export const isInbox = (subject: string) =>
  subject.startsWith(CALL_INBOXES) || subject.startsWith('_INBOX.');

export const broadcastSubject = ({ name }: Pick<Call, 'name'>, service = 'all') =>
  `${INTERNAL_PREFIX}each.${name}.${service}`;
