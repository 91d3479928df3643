import type { Command } from 'commander';
import { call } from '../calls';
import { jsonFlag } from '../flags';
import { note, printResult, type JsonFlag } from '../output';
import { startRecording, type Recording } from '../trace/recording';
import { duration, waterfall } from '../trace/waterfall';

const TRACEABLE = [
  'run',
  'exec',
  'create',
  'pause',
  'resume',
  'fork',
  'snapshot',
  'checkpoint',
  'rm',
];

const columnsOf = (stream: NodeJS.WriteStream) => (stream.isTTY && stream.columns) || undefined;

export function addTraceCommand(program: Command): void {
  program
    .command('trace <TRACE_ID>')
    .description("print a recent trace as a waterfall; the id is a traceparent's, or a log line's")
    .addOption(jsonFlag())
    .action(async (traceId: string, flags: JsonFlag) => {
      const trace = await call('trace.get', { traceId });
      printResult(flags, trace, waterfall(trace, columnsOf(process.stdout)));
    });
}

/**
 * Gives `--trace` to the commands that work on sandboxes. The returned function prints the trace
 * once the command has ended, well or badly, and never changes its result.
 */
export function addTraceFlags(program: Command): (interrupted: boolean) => Promise<void> {
  let recording: Recording | undefined;
  for (const command of program.commands.filter((each) => TRACEABLE.includes(each.name()))) {
    command
      .option('--trace', 'afterwards, print on stderr where the time went')
      .on('option:trace', () => (recording = startRecording()));
  }
  return async (interrupted) => {
    if (!recording) return;
    if (interrupted) return note(`for the trace, run \`offshoot trace ${recording.traceId}\``);
    try {
      const trace = await recording.read();
      if (!trace) return;
      const lines = waterfall(trace, columnsOf(process.stderr));
      const { commandMs } = recording;
      if (commandMs !== undefined) lines.push('', `The command ran for ${duration(commandMs)}.`);
      process.stderr.write(`\n${lines.join('\n')}\n`);
    } catch (error) {
      note(`could not read trace ${recording.traceId}: ${(error as Error).message}`);
    }
  };
}
