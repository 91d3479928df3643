import type { Command } from 'commander';
import { kindOf, wordsOf, type Kind } from './names';

/** A whole id has 20 digits, and costs no look-up. */
const PREFIX = /^[0-9a-f]{3,19}$/i;
const HEX_KINDS: Kind[] = ['sandbox', 'group', 'job', 'artifact', 'key'];
const WITH_PATHS = ['SRC', 'DST', 'ID:PATH'];
const OF_FLAGS: Record<string, Kind> = { sandbox: 'sandbox', from: 'sandbox', group: 'group' };
const MATCHES_SHOWN = 5;

/** The one id that starts so. With none it gives the text back, for the platform to refuse. */
export function expand(text: string, kind: Kind, all: string[]): string {
  const [first = text, ...others] = all.filter((id) => id.startsWith(text.toLowerCase()));
  if (others.length === 0) return first;
  const some = [first, ...others].slice(0, MATCHES_SHOWN).join(', ');
  throw new Error(
    `"${text}" could be any of ${others.length + 1} ${kind} ids, such as ${some}: give more of it`,
  );
}

/** Lets every command take the start of an id. */
export function acceptPrefixes(program: Command): void {
  const lists = new Map<Kind, Promise<string[]>>();
  async function whole(value: unknown, kind: Kind | undefined): Promise<unknown> {
    if (Array.isArray(value)) return Promise.all(value.map((each) => whole(each, kind)));
    if (typeof value !== 'string' || !kind || !HEX_KINDS.includes(kind)) return value;
    const [head = '', ...rest] = value.split(':');
    if (!PREFIX.test(head)) return value;
    const list = lists.get(kind) ?? wordsOf(kind);
    lists.set(kind, list);
    return [expand(head, kind, await list), ...rest].join(':');
  }

  program.hook('preAction', async (_program, command) => {
    for (const [index, argument] of command.registeredArguments.entries()) {
      const value: unknown = command.processedArgs[index];
      const inGuest = WITH_PATHS.includes(argument.name()) && String(value).includes(':');
      command.processedArgs[index] = await whole(
        value,
        inGuest ? 'sandbox' : kindOf(command, argument.name()),
      );
    }
    for (const option of command.options.filter(({ flags }) => flags.includes('<ID'))) {
      const name = option.attributeName();
      const value: unknown = command.getOptionValue(name);
      if (value !== undefined) command.setOptionValue(name, await whole(value, OF_FLAGS[name]));
    }
  });
}
