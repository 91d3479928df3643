import { AUDIT_KINDS, type AuditKind } from '@offshoot/contracts';
import type { AuditEntry } from '@offshoot/sdk';
import { Option, type Command } from 'commander';
import { openOffshoot } from '../calls';
import { jsonFlag, projectFlag, wholeNumber, type ProjectFlag } from '../flags';
import { printResult, table, type JsonFlag } from '../output';

const PAGE = 500;

async function listEntries(flags: JsonFlag & ProjectFlag & { kind?: AuditKind; limit: number }) {
  const { project, kind } = flags;
  const { audit } = await openOffshoot();
  const entries: AuditEntry[] = [];
  for await (const entry of audit.list({ project, kind, limit: Math.min(PAGE, flags.limit) })) {
    if (entries.push(entry) === flags.limit) break;
  }
  const rows = entries.map(({ at, keyId, operation, target, outcome, count, detail }) => [
    at,
    keyId,
    operation,
    target,
    count > 1 ? `${outcome} (${count} times)` : outcome,
    detail,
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
    .action(listEntries);
}
