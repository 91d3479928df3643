import type { Command } from 'commander';

/** Each line starts with its command's words. `$id` stands for a sandbox's id, or the start of one. */
export const EXAMPLES = `
up --detach
up --nodes 2 --port 7070
down
status --json
env
doctor
setup
setup --template interpreter
console
completion bash
cluster init ./cluster
run base -- python3 -V
run python:3.12 --volume work:/work -- python /work/train.py
exec $id -- sh -c 'echo hello >note'
exec $id --user root --timeout 60 -- apt-get update
shell $id --user root
logs $id $command --follow
kill $id $command --signal SIGKILL
create base
create python:3.12 --memory 2048 --history --allow api.github.com
ls --state paused --label team=rl
inspect $id
rm $id
cp ./project $id:/home/user
cp $id:result.json -
forward $id 8080:8000
port url $id 8000
port public $id 8000
port private $id 8000
update $id --allow example.com --cpu-limit 50
metrics $id
mcp
pause $id --durable
resume $id
resume $id --recover
checkpoint $id
snapshot $id --name ready
fork $id --count 4
fork $id --step 2
timeout $id 600 --on-timeout delete
volume create work --size 4096
volume ls
volume rm work
artifact create $id:/home/user/report.pdf --expires 3600
artifact link $artifact
artifact ls
artifact rm $artifact
history $id
history $id --export
step $id
rewind $id --step 0
diff $id --from 0 --to 2 --patch
grade $id --files ./tests -- sh /grader/run.sh
group create base --count 8 --history --seed 7
group ls
group inspect $group --quiet
group exec $group -- sh -c 'echo $OFFSHOOT_MEMBER_SEED'
group update $group --budget 5
group rm $group
template pull python:3.12 --name python
template build . --name web
template prepare images.txt
template ls
template inspect web
template tag web web:v2
template rm web:v2
job ls --state running
job inspect $job
job logs $job --follow
job cancel $job
node ls
node drain node-1
node undrain node-1
node rm node-2
store status
store collect
trace 4bf92f3577b34da6a3ce929d0e0e4736
project create lab --budget 200
project ls
quota show --project lab
quota set --project lab --budget 500
key create --project lab --scope read exec
key ls
key revoke $key
secret set github --host api.github.com --from-env GITHUB_TOKEN
secret ls
secret rm github
audit --limit 20
usage --sandbox $id
usage --by day,template --csv
rate ls
rate set --cpu 0.05
`
  .trim()
  .split('\n');

const FIRST_STEPS = ['run base -- python3 -V', 'create base', 'exec $id -- ls', 'console'];

/** The words that lead to a command. */
export const pathOf = (command: Command): string =>
  command.parent?.parent ? `${pathOf(command.parent)} ${command.name()}` : command.name();

export const allCommands = (parent: Command): Command[] =>
  parent
    .createHelp()
    .visibleCommands(parent)
    .filter((command) => parent.commands.includes(command))
    .flatMap((command) => [command, ...allCommands(command)]);

export const examplesOf = (command: Command) =>
  EXAMPLES.filter((line) => `${line} `.startsWith(`${pathOf(command)} `));

export function addExamples(program: Command): void {
  const text = (lines: string[]) =>
    ['\nExamples:', ...lines.map((it) => `  offshoot ${it}`)].join('\n');
  program.addHelpText(
    'after',
    `${text(FIRST_STEPS)}\n\nAn id may be cut to its first 3 characters or more.`,
  );
  for (const command of allCommands(program))
    command.addHelpText('after', () => text(examplesOf(command)));
}
