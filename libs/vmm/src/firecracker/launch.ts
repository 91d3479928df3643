import { existsSync } from 'node:fs';
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import type { MachineShape, VmRecord } from '../driver';
import type { Jail } from '../jail';
import { JailRoot } from '../jail-root';
import { MAKE_TAP } from '../tap';
import { poll, VmWatch } from '../vm-watch';
import { FirecrackerApi } from './api';
import { SPARE_BYTES, SPARES } from './machine';

/** Room in the jail beside one diff of guest memory: the VMM's binary, the kernel, the state. */
const JAIL_FILES_MIB = 192;

/**
 * Runs in new mount and network namespaces, which end with the process.
 *
 * The jail is a tmpfs. A diff's holes mean "unchanged", so they must be exact to the page, which
 * not every filesystem promises; Firecracker syncs the diff while the guest is stopped; and the
 * jailer's device nodes would not work in a run folder mounted nodev.
 */
const PREPARE = `set -e
mount --no-mtab -t tmpfs -o "size=$2m,nr_inodes=256,mode=0700,nosuid$3" jail "$1"
uid=$4
${MAKE_TAP}
shift 4; exec "$@"`;

export interface FirecrackerProcess {
  pid: number;
  uid: number;
  jail: Jail;
  root: JailRoot;
  api: FirecrackerApi;
  watch: VmWatch;
  shape: MachineShape;
}

export interface LaunchSpec {
  binary: string;
  jailer: string;
  shape: MachineShape;
  timeoutMs: number;
}

const apiSocketOf = ({ id }: Jail) => `api-${id}.sock`;

/** Starts an empty Firecracker under its jailer, and waits until its API answers. */
export async function launch(jail: Jail, spec: LaunchSpec): Promise<FirecrackerProcess> {
  const { binary, jailer, shape, timeoutMs } = spec;
  const { uid } = jail;
  if (uid === null) throw new Error("Firecracker's jailer needs root");
  const base = join(jail.dir, 'chroot');
  await mkdir(base);
  const apiSocket = apiSocketOf(jail);
  const noHugePages = existsSync('/sys/kernel/mm/transparent_hugepage') ? ',huge=never' : '';

  // Every program here replaces the one before, so the child's id is Firecracker's.
  const { pid } = jail.launch([
    ...['unshare', '--mount', '--net', 'sh', '-c', PREPARE, 'prepare'],
    ...[base, `${shape.memoryMib + JAIL_FILES_MIB}`, noHugePages, `${uid}`],
    ...[jailer, '--id', jail.id, '--exec-file', binary, '--chroot-base-dir', base],
    ...['--uid', `${uid}`, '--gid', `${uid}`],
    ...['--', '--api-sock', `/${apiSocket}`, '--level', 'Warn'],
  ]);
  if (pid === undefined) throw new Error((await jail.exited).cause);
  const watch = new VmWatch(jail, timeoutMs);

  // Only this jail has a socket of that name, so finding it shows that the root has changed.
  const rootPath = `/proc/${pid}/root`;
  await poll(watch, 'starting Firecracker', () => existsSync(join(rootPath, apiSocket)));
  const root = await JailRoot.open(rootPath, uid);
  try {
    const api = new FirecrackerApi(() => root.connect(apiSocket));
    // The socket's file exists a moment before it listens.
    const answers = () =>
      api.call('GET', '/').then(
        () => true,
        (error: NodeJS.ErrnoException) => error.code !== 'ECONNREFUSED' && Promise.reject(error),
      );
    await poll(watch, 'starting Firecracker', answers);
    await Promise.all(SPARES.map((name) => root.create(name, Buffer.alloc(SPARE_BYTES))));
    return { pid, uid, jail, root, api, watch, shape };
  } catch (error) {
    await root.close();
    throw error;
  }
}

/** Opens the root and the API of a Firecracker that an earlier owner launched. */
export async function rejoin(
  jail: Jail,
  { pid, shape }: VmRecord,
  timeoutMs: number,
): Promise<FirecrackerProcess> {
  const { uid } = jail;
  if (uid === null) throw new Error("Firecracker's jailer needs root");
  const root = await JailRoot.open(`/proc/${pid}/root`, uid);
  const api = new FirecrackerApi(() => root.connect(apiSocketOf(jail)));
  return { pid, uid, jail, root, api, watch: new VmWatch(jail, timeoutMs), shape };
}
