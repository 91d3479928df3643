import { readFile } from 'node:fs/promises';

/** /proc counts processor time in hundredths of a second. */
const TICK_MS = 10;

/** The processor time that a process has had. */
export async function cpuMsOf(pid: number): Promise<number> {
  const stat = await readFile(`/proc/${pid}/stat`, 'utf8');
  const [user = 0, system = 0] = stat
    .slice(stat.lastIndexOf(')'))
    .split(' ')
    .slice(12, 14)
    .map(Number);
  return (user + system) * TICK_MS;
}

/** The memory that a process holds alone, and what it maps from files. */
export async function memoryOf(
  pid: number,
): Promise<{ privateBytes: number; sharedBytes: number }> {
  const status = await readFile(`/proc/${pid}/status`, 'utf8');
  const bytes = (field: RegExp) => 1024 * Number(field.exec(status)?.[1] ?? 0);
  return { privateBytes: bytes(/^RssAnon:\s*(\d+)/m), sharedBytes: bytes(/^RssFile:\s*(\d+)/m) };
}
