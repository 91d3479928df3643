import { spawn } from 'node:child_process';
import { closeSync, openSync, readFileSync, readSync, writeSync } from 'node:fs';
import type { Duplex } from 'node:stream';
import { shellWord } from '@offshoot/assets';
import { syncPath } from '@offshoot/durable-fs';
import { GuestClient } from '@offshoot/guest-client';
import { bare, type VmmIdentity } from '@offshoot/vmm';
import { kill, type PlainFiles, type SpawnBare, type SpawnBareBoot } from './bare-vm';

const PAGE = 4096;
/** In the top byte of a pagemap entry: present, swapped, and backed by the file. */
const [RESIDENT, FILE_BACKED] = [0xc0, 0x20];

/** QEMU cannot save a diff, so this copies the pages that are private to its mapping. */
function copyDirtyPages(pid: number, { memory, shape }: PlainFiles, into: string): void {
  const mapping = readFileSync(`/proc/${pid}/maps`, 'utf8')
    .split('\n')
    .find((line) => line.endsWith(memory));
  const start = Number.parseInt(mapping ?? '', 16);
  const pages = (shape.memoryMib * 2 ** 20) / PAGE;
  const fds = [
    openSync(`/proc/${pid}/pagemap`, 'r'),
    openSync(`/proc/${pid}/mem`, 'r'),
    openSync(into, 'r+'),
  ] as const;
  const [pagemap, source, target] = fds;
  const entries = Buffer.allocUnsafe(pages * 8);
  readSync(pagemap, entries, 0, entries.length, (start / PAGE) * 8);
  const dirty = (page: number) => {
    const flags = entries[page * 8 + 7] ?? 0;
    return (flags & RESIDENT) !== 0 && (flags & FILE_BACKED) === 0;
  };
  const buffer = Buffer.allocUnsafe(256 * PAGE);
  for (let page = 0; page < pages; page++) {
    let bytes = 0;
    while (bytes < buffer.length && dirty(page + bytes / PAGE)) bytes += PAGE;
    if (bytes === 0) continue;
    readSync(source, buffer, 0, bytes, start + page * PAGE);
    writeSync(target, buffer, 0, bytes, page * PAGE);
    page += bytes / PAGE - 1;
  }
  fds.forEach((fd) => closeSync(fd));
}

async function launch(
  accelerator: VmmIdentity['accelerator'],
  { shape, disk }: Pick<PlainFiles, 'shape' | 'disk'>,
  more: string[],
) {
  const root = {
    driver: 'file',
    'node-name': 'root',
    filename: disk,
    locking: 'off',
    discard: 'unmap',
  };
  const [program, ...prefix] = bare.QEMU_COMMAND;
  const child = spawn(
    program,
    [
      ...prefix,
      ...bare
        .qemuArguments(shape, accelerator)
        .filter((word) => word !== '--preconfig')
        // QEMU 7.2 saves to a file only through another program.
        .map((word) => word.replace(',spawn=deny', '')),
      ...['-blockdev', JSON.stringify(root), ...more],
    ],
    { stdio: ['ignore', 'ignore', 'ignore', 'pipe', 'pipe', 'pipe'] },
  );
  // A socket breaks only when the process is killed at the end of its round.
  const socket = (fd: number) => (child.stdio.at(fd) as Duplex).on('error', () => undefined);
  const qmp = new bare.Qmp(socket(bare.QMP_FD));
  const agent = new GuestClient(() => Promise.resolve(socket(bare.AGENT_FD)));
  await qmp.execute('qmp_capabilities');
  await qmp.execute('query-status');
  return { child, socket, qmp, agent };
}

/** QEMU with anonymous memory and its kernel loaded, stopped before the first instruction. */
export function bareQemuBoot(accelerator: VmmIdentity['accelerator']): SpawnBareBoot {
  return async (files) => {
    const { kernel, initramfs, commandLine } = files;
    const words = ['-S', '-kernel', kernel, '-initrd', initramfs, '-append', commandLine];
    const { child, qmp, agent } = await launch(accelerator, files, words);
    return { agent, boot: () => qmp.execute('cont'), end: () => kill(child, agent) };
  };
}

/** QEMU with its machine fully built on the plain files, waiting for state. */
export function bareQemu(accelerator: VmmIdentity['accelerator']): SpawnBare {
  return async (files, captureInto) => {
    const { shape, memory } = files;
    const ram = {
      'qom-type': 'memory-backend-file',
      id: 'ram',
      size: shape.memoryMib * 2 ** 20,
      'mem-path': memory,
      share: false,
    };
    const { child, socket, qmp, agent } = await launch(accelerator, files, [
      ...['-object', JSON.stringify(ram), '-machine', 'memory-backend=ram'],
      ...['-incoming', 'defer'],
    ]);
    return {
      agent,
      async restore(deviceState) {
        socket(bare.STATE_FD).end(deviceState);
        const uri = `fd:${bare.STATE_FD}`;
        await Promise.all([qmp.event('RESUME'), qmp.execute('migrate-incoming', { uri })]);
      },
      async capture() {
        if (!captureInto || !child.pid) throw new Error('this guest has no file to capture into');
        const filename = `${captureInto}.state`;
        await Promise.all([
          qmp.execute('stop'),
          qmp.execute('xen-save-devices-state', { filename, live: false }),
        ]);
        copyDirtyPages(child.pid, files, captureInto);
        await qmp.execute('cont');
        return readFileSync(filename);
      },
      async saveWhole() {
        if (!captureInto) throw new Error('this guest has no file to save into');
        const capabilities = [{ capability: 'events', state: true }];
        await Promise.all([
          qmp.execute('stop'),
          qmp.execute('migrate-set-capabilities', { capabilities }),
          qmp.execute('migrate-set-parameters', { 'max-bandwidth': 2 ** 40 }),
          qmp.event('MIGRATION completed'),
          qmp.execute('migrate', { uri: `exec:cat >${shellWord(captureInto)}` }),
        ]);
        await syncPath(captureInto);
        await qmp.execute('cont');
      },
      end: () => kill(child, agent),
    };
  };
}
