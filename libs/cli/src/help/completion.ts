import { Argument, type Command, type Option } from 'commander';
import { isKind, kindOf, knownWordsOf, type Kind } from './names';

const LOOK_UP_MS = 2000;
/** A shell would expand or split anything else. */
const PLAIN = /^[\w@%+=:,./-]+$/;

/** Each asks this program, and falls back on file names. */
const SCRIPTS = {
  bash: `_offshoot() {
  local words
  read -ra words <<<"\${COMP_LINE:0:COMP_POINT}"
  [[ \${COMP_LINE:COMP_POINT-1:1} != ' ' ]] || words+=('')
  mapfile -t COMPREPLY < <(offshoot complete -- "\${words[@]:1}" 2>/dev/null)
  # Bash replaces only what follows the last colon.
  [[ \${words[-1]} != *:* ]] || COMPREPLY=("\${COMPREPLY[@]#"\${words[-1]%:*}:"}")
}
complete -o default -F _offshoot offshoot`,
  zsh: `_offshoot() {
  local -a found=(\${(f)"$(offshoot complete -- "\${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -a found; else _files; fi
}
compdef _offshoot offshoot`,
  fish: `function __offshoot_complete
  set -l last (commandline -ct)
  set -l found (offshoot complete -- (commandline -opc)[2..] "$last" 2>/dev/null)
  or return
  set -q found[1]; and string join \\n -- $found; or __fish_complete_path "$last"
end
complete -c offshoot -f -a '(__offshoot_complete)'`,
};

/** What the last of `words`, which may be empty, can become. */
export async function candidates(
  program: Command,
  words: string[],
  lookUp: (kind: Kind) => Promise<string[]>,
): Promise<string[]> {
  const typed = words.at(-1) ?? '';
  let [command, position] = [program, 0];
  let awaiting: Option | undefined;
  for (const word of words.slice(0, -1)) {
    if (word === '--') return [];
    const inner = position === 0 && command.commands.find((each) => each.name() === word);
    if (awaiting) awaiting = undefined;
    else if (inner) command = inner;
    else if (!word.startsWith('-')) position++;
    else awaiting = command.options.find((it) => it.required && [it.long, it.short].includes(word));
  }

  const help = command.createHelp();
  async function all(): Promise<readonly string[]> {
    if (awaiting) {
      const name = awaiting.attributeName();
      return awaiting.argChoices ?? (isKind(name) ? lookUp(name) : []);
    }
    if (typed.startsWith('-'))
      return help.visibleOptions(command).flatMap(({ long }) => long ?? []);
    if (command.commands.length > 0) return help.visibleCommands(command).map((it) => it.name());
    const { registeredArguments: all } = command;
    const argument = all[position] ?? all.findLast(({ variadic }) => variadic);
    const kind = argument && kindOf(command, argument.name());
    return argument?.argChoices ?? (kind ? lookUp(kind) : []);
  }
  return (await all()).filter((word) => word.startsWith(typed) && PLAIN.test(word));
}

export function addCompletionCommands(program: Command): void {
  program
    .command('completion')
    .description('print what makes a shell complete commands, flags, ids and names')
    .addArgument(new Argument('<SHELL>').choices(Object.keys(SCRIPTS)))
    .action((shell: keyof typeof SCRIPTS) => void process.stdout.write(`${SCRIPTS[shell]}\n`));
  program.command('complete [WORDS...]', { hidden: true }).action(async (words: string[]) => {
    // A shell must not hang on a stack that is down.
    setTimeout(() => process.exit(), LOOK_UP_MS);

    for (const word of await candidates(program, words, knownWordsOf))
      process.stdout.write(`${word}\n`);
  });
}
