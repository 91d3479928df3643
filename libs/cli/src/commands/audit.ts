import { AUDIT_KINDS, type AuditKind } from '@offshoot/contracts';
import type { AuditEntry } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { openClient } from '../client';
import { jsonFlag, projectFlag, wholeNumber, type ProjectFlag } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

const PAGE = 500;

async function audit(flags: JsonFlag & ProjectFlag & { kind?: AuditKind; limit: number }) {
  const { project, kind } = flags;
  const client = await openClient();
  const entries: AuditEntry[] = [];
  let after: string | undefined;
  do {
    const limit = Math.min(PAGE, flags.limit - entries.length);
    const page = await client.call('audit.list', { project, kind, limit, after });
    entries.push(...page.entries);
    after = page.next ?? undefined;
  } while (after !== undefined && entries.length < flags.limit);
  const rows = entries.map(({ at, keyId, operation, target, outcome, count, detail }) => [
    ...[at, keyId, operation, target, count > 1 ? `${outcome} (${count} times)` : outcome, detail],
  ]);
  const header = ['AT', 'KEY', 'OPERATION', 'TARGET', 'OUTCOME', 'DETAIL'];
  printResult(flags, entries, table([header, ...rows]));
}

export function addAuditCommand(program: Command): void {
  program
    .command('audit')
    .description("list a project's changes and denials, newest first")
    .addOption(projectFlag())
    .addOption(new Option('--kind <KIND>', 'only these').choices(AUDIT_KINDS))
    .option('--limit <N>', 'how many', wholeNumber(1, 1_000_000), 100)
    .addOption(jsonFlag())
    .action(audit);
}
