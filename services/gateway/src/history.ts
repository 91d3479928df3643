import {
  hasCode,
  OffshootError,
  schedulerCalls,
  type ExecResult,
  type HistoryPolicy,
  type ParsedRequestOf,
  type Step,
  type StepCommand,
} from '@offshoot/contracts';
import type { Context } from './dispatcher';
import { headOf, jsonBytes, withOutputCut } from './exec-results';
import type { Kit } from './kit';
import { throughRestart } from './through-restart';

const MAX_PROGRAM_BYTES = 8192;

function firstWords(argv: string[]): string[] {
  const words: string[] = [];
  let left = MAX_PROGRAM_BYTES;
  for (const word of argv) {
    if (left <= 0) break;
    words.push(headOf(word, left));
    left -= jsonBytes(word) + 3;
  }
  return words;
}

/** As much of a command as a step keeps. */
function shortened(command: StepCommand, { outputBytes }: HistoryPolicy): StepCommand {
  const argv = command.argv && firstWords(command.argv);
  const script = command.script && headOf(command.script, MAX_PROGRAM_BYTES);
  return {
    ...withOutputCut(command, outputBytes),
    argv,
    script,
    clipped:
      command.clipped || script !== command.script || argv?.join('\0') !== command.argv?.join('\0'),
  };
}

/** Turns commands that have ended into steps. */
export class History {
  constructor(private readonly parts: Pick<Kit, 'bus' | 'router' | 'spending' | 'act' | 'scale'>) {}

  /** Runs an exec, and then makes its step. Its result is never lost to a failure of that. */
  async exec(
    request: ParsedRequestOf<'sandbox.exec'>,
    context: Context,
    run: () => Promise<ExecResult>,
  ): Promise<ExecResult> {
    const { id, skipStep, argv = null, script = null, user = null, cwd = null } = request;
    const result = await run();
    const { outcome, cause, ...rest } = result;
    if (skipStep || outcome === 'sandbox_lost') return result;
    const command = { ...rest, outcome, argv, script, clipped: false, user, cwd };
    try {
      const policy = await this.parts.router.historyOf(context.project, id);
      if (!policy) return result;
      const step = await this.add(context, id, shortened(command, policy), performance.now());
      return { ...result, step: step.number, stepFailure: step.cause ?? undefined };
    } catch (error) {
      return { ...result, stepFailure: OffshootError.from(error).message };
    }
  }

  async record({ id, commandId }: ParsedRequestOf<'history.record'>, context: Context) {
    const policy = await this.parts.router.historyOf(context.project, id);
    const askedMs = performance.now();
    // The scheduler has the words for a sandbox with no history.
    const command =
      policy && commandId !== undefined
        ? shortened(await this.ended(context, id, commandId, policy), policy)
        : null;
    return this.add(context, id, command, askedMs);
  }

  private async ended(context: Context, id: string, commandId: string, policy: HistoryPolicy) {
    const { act } = this.parts;
    const [{ commands }, { exit, stdout, stderr }] = await Promise.all([
      act(context, 'list', 'command.list', { id }),
      act(context, 'read', 'command.read', { id, commandId, maxBytes: policy.outputBytes + 4 }),
    ]);
    if (!exit) throw new OffshootError('wrong_state', `command ${commandId} has not ended`);
    const listed = commands.find((each) => each.commandId === commandId);
    const text = ({ data }: typeof stdout) => Buffer.from(data, 'base64').toString();
    return {
      commandId,
      ...exit,
      argv: listed?.argv ?? [],
      script: null,
      clipped: listed?.clipped ?? true,
      user: listed?.user ?? null,
      cwd: listed?.cwd ?? null,
      stdout: text(stdout),
      stderr: text(stderr),
      stdoutBytes: stdout.totalBytes,
      stderrBytes: stderr.totalBytes,
      truncated: [stdout, stderr].some((page) => page.offset > 0 || page.next < page.totalBytes),
    };
  }

  private async add(
    context: Context,
    id: string,
    command: StepCommand | null,
    endedMs: number,
  ): Promise<Step> {
    const { bus, scale } = this.parts;
    const { project, operationId } = context;
    const key = command?.commandId ?? operationId;
    const request = { project, id, key, command, refusal: await this.refusal(context) };
    return throughRestart(scale, () =>
      bus.call(schedulerCalls.addStep, { ...request, sinceMs: performance.now() - endedMs }),
    );
  }

  /** A project that may store no more still gets its steps, but with no state. */
  private async refusal({ project, principal }: Context): Promise<string | null> {
    try {
      await this.parts.spending.require(project, { stores: true }, await principal.quota());
      return null;
    } catch (error) {
      if (hasCode(error, 'quota_exceeded')) return error.message;
      throw error;
    }
  }
}
