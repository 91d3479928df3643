import type { Probe } from '../model/sandbox-model';

/** On the guest's disk, and in its memory. */
export const FOLDERS = ['/var/tmp', '/dev/shm'];
export const COUNTER_FILE = '/dev/shm/counter';
const RESET_PIPE = '/dev/shm/reset';
export const TICK_MS = 500;

/**
 * Counts in its own memory, and starts no process to do it. It shows the count and the longest time
 * between two ticks, in one write of one size. The pipe keeps a second copy from running.
 */
export const COUNTER_SCRIPT = `mkfifo ${RESET_PIPE} || exit
exec 3<>${RESET_PIPE}
count=0 longest=0 last=\${EPOCHREALTIME/./}
while :; do
  now=\${EPOCHREALTIME/./}
  (( count++, longest = now - last > longest ? now - last : longest, last = now ))
  printf '%10d %12d' $count $((longest / 1000)) 1<>${COUNTER_FILE}
  read -t ${TICK_MS / 1000} -u 3 && longest=0
done`;
export const FORGET_GAPS_SCRIPT = `echo 1<>${RESET_PIPE}`;

export function parseCounter(base64: string): { count: number; longestGapMs: number } {
  const [count = 0, longestGapMs = 0] = atob(base64).trim().split(/ +/).map(Number);
  return { count, longestGapMs };
}

/** Reads files past the guest's page cache, which would hide what became of its disk. */
export const checksumScript = (paths: string[]) =>
  `sync; echo 1 >/proc/sys/vm/drop_caches; exec md5sum /dev/null ${paths.join(' ')}`;

export const parseChecksums = (stdout: string) =>
  new Map(stdout.split('\n').map((line) => [line.slice(34), line.slice(0, 32)]));

/** Notes each run of its own, so that a second one would show. */
export const probeScript = (name: string) => `echo >>/dev/shm/${name}
mapfile runs </dev/shm/${name}
echo \${#runs[@]} $HOSTNAME $EPOCHREALTIME`;

export function parseProbe(stdout: string): Probe {
  const [runs, hostname = '', seconds] = stdout.trim().split(' ');
  return { runs: Number(runs), hostname, clockMs: Math.round(Number(seconds) * 1000) };
}
