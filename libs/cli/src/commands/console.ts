import type { Scope } from '@offshoot/contracts';
import { hasCode } from '@offshoot/sdk';
import type { Command } from 'commander';
import { openClient, targetOf } from '../client';
import { jsonFlag, projectFlag, type ProjectFlag } from '../flags';
import { note, printResult, type JsonFlag } from '../output';

const KEY_HOURS = 12;
/** All that the console uses. Only `operator` sees nodes. */
const WANTED: Scope[] = ['sandboxes', 'exec', 'read', 'usage', 'operator'];

async function printLink({ project, ...flags }: JsonFlag & ProjectFlag): Promise<void> {
  const client = await openClient();
  const make = (scopes: typeof WANTED) =>
    client.call('key.create', {
      project,
      scopes,
      name: 'console',
      expiresInMs: KEY_HOURS * 3600_000,
    });
  const unless =
    <T>(otherwise: () => T) =>
    (error: unknown) => {
      if (!hasCode(error, 'permission_denied', 'invalid_request')) throw error;
      return otherwise();
    };
  const key = await make(WANTED).catch(
    unless(() => make(WANTED.slice(0, -1)).catch(unless(() => undefined))),
  );
  const url = `${targetOf().url.replace(/\/$/, '')}/console/${key ? `#key=${key.secret}` : ''}`;
  note(
    key ? `this link holds a new key, which ends in ${KEY_HOURS} hours` : 'sign in with your key',
  );
  printResult(flags, { url }, [url]);
}

export function addConsoleCommand(program: Command): void {
  program
    .command('console')
    .description('print a link to the web console, which signs you in')
    .addOption(projectFlag())
    .addOption(jsonFlag())
    .action(printLink);
}
