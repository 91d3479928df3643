import { isDomain, matchesHost, plainHost } from '@offshoot/contracts';
import * as dns from 'dns-packet';
import { ROUTER } from './addresses';
import type { Slot } from './slot';
import { addressesIn } from './upstream-dns';

const MAX_QUESTIONS = 64;
const MAX_UDP_BYTES = 512;
/** Brief, so that a change of policy soon shows. */
const TTL_SECONDS = 5;
const CODES = { none: 0, failure: 2, noSuchName: 3 };
/** Guests have no IPv6, and an HTTPS record would offer them addresses and protocols around the proxy. */
const UNANSWERED = ['AAAA', 'UNKNOWN_64', 'UNKNOWN_65', 'SVCB', 'HTTPS'];

export type Ask = (question: dns.Question) => Promise<Buffer>;
type Asker = Pick<Slot, 'reach' | 'broker' | 'questions'>;

function replyOf(question: dns.Question, flags: number, answers: dns.Answer[] = []): Buffer {
  flags |= dns.RECURSION_DESIRED | dns.RECURSION_AVAILABLE;
  return dns.encode({ type: 'response', flags, questions: [question], answers });
}

/**
 * A name that has a secret, or that only its name allows, resolves to the proxy. With an allowlist no
 * other name leaves the node, so that queries carry nothing out.
 */
async function answer({ reach, broker }: Asker, question: dns.Question, ask: Ask): Promise<Buffer> {
  const { name, type } = question;
  const { mode } = reach.policy;
  const host = plainHost(name);
  const hasSecret = matchesHost((await broker?.hosts()) ?? [], host);
  const mayAsk =
    mode === 'internet' || (mode === 'allowlist' && (hasSecret || reach.listsName(host)));
  if (!mayAsk || !isDomain(host)) return replyOf(question, CODES.noSuchName);
  if (UNANSWERED.includes(type)) return replyOf(question, CODES.none);
  const toProxy = () =>
    replyOf(question, CODES.none, [{ type: 'A', name, ttl: TTL_SECONDS, data: ROUTER }]);
  if (type === 'A' && hasSecret) return toProxy();
  const reply = await ask({ name, type });
  if (type !== 'A' || mode === 'internet') return reply;
  return addressesIn(reply).every((address) => reach.allows(address)) ? reply : toProxy();
}

function questionOf(query: Buffer): dns.Question | undefined {
  try {
    const { type, questions = [] } = dns.decode(query);
    const [question] = questions;
    if (type !== 'query' || questions.length !== 1 || question?.class !== 'IN') return undefined;
    replyOf(question, CODES.none);
    return question;
  } catch {
    return undefined;
  }
}

/** The reply to a guest's query, or nothing if that is malformed or one too many. Never fails. */
export async function resolve(slot: Asker, query: Buffer, over: 'udp' | 'tcp', ask: Ask) {
  const question = slot.questions < MAX_QUESTIONS && questionOf(query);
  if (!question) return undefined;
  slot.questions++;
  let reply = await answer(slot, question, ask).catch(() => replyOf(question, CODES.failure));
  slot.questions--;
  if (over === 'udp' && reply.length > MAX_UDP_BYTES)
    reply = replyOf(question, dns.TRUNCATED_RESPONSE);
  query.copy(reply, 0, 0, 2);
  return reply;
}
