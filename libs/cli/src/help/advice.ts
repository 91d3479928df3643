import { OffshootError } from '@offshoot/sdk';
import leven from 'leven';
import { isKind, knownWordsOf, type Kind } from './names';

const SUGGESTIONS = 3;
const NAMED_KINDS: Kind[] = ['template', 'volume', 'node'];

const BY_CODE: Partial<Record<OffshootError['code'], string>> = {
  unauthenticated:
    'set OFFSHOOT_API_KEY to a live key; `offshoot env` prints that of the local stack',
  quota_exceeded: '`offshoot quota` shows the limits, and what is in use',
  no_capacity:
    'pause or delete some sandboxes, or wait longer with --queue; `offshoot node ls` shows the room',
  unavailable: 'try again; `offshoot status` and `offshoot node ls` show what is down',
  incompatible: '`offshoot node ls` shows what each node runs',
  sandbox_lost: '`offshoot resume --recover` takes it back to its last pause or checkpoint',
  no_space:
    'free some space; `offshoot node ls` shows that of the nodes, and --disk gives a guest more',
  internal: "the service's log has the cause; a local stack keeps those in logs/ of its home",
};

/** The names that a slip of the hand could have turned into `typed`, closest first. */
export function similar(typed: string, names: string[]): string[] {
  const most = Math.max(2, Math.floor(typed.length / 4));
  return names
    .map((name) => ({ name, edits: leven(typed.toLowerCase(), name.toLowerCase()) }))
    .filter(({ name, edits }) => edits <= most && edits < name.length)
    .sort((a, b) => a.edits - b.edits)
    .slice(0, SUGGESTIONS)
    .map(({ name }) => name);
}

async function whereIs(kind: Kind, typed: string): Promise<string> {
  const list = `\`offshoot ${kind === 'sandbox' ? '' : `${kind} `}ls\` lists them`;
  if (!NAMED_KINDS.includes(kind)) return list;
  const close = similar(typed, await knownWordsOf(kind));
  return close.length > 0 ? `did you mean ${close.join(' or ')}? ${list}` : list;
}

/** What to do next, if the error leaves that open. */
export async function adviceOn(error: unknown): Promise<string | undefined> {
  if (!(error instanceof OffshootError)) return undefined;
  const { code, message } = error;
  const [, kind = '', typed = ''] = /^there is no (\w+) "(.*?)"/.exec(message) ?? [];
  if (code === 'not_found' && isKind(kind)) return whereIs(kind, typed);
  const paused = /^sandbox (\w+) is paused/.exec(message)?.[1];
  if (code === 'wrong_state' && paused) return `\`offshoot resume ${paused}\` continues it`;
  const scope = /needs the scope "(\w+)"/.exec(message)?.[1];
  if (scope) return `an admin can make such a key: \`offshoot key create --scope ${scope}\``;
  return BY_CODE[code];
}
