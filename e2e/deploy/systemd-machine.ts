import { execFile, spawn, type ChildProcess } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { checkoutRoot } from '@offshoot/assets';
import { waitFor } from '@offshoot/testing';

const exec = promisify(execFile);
const NAMESPACES = ['--pid', '--mount', '--net', '--uts', '--ipc'];
const PATH = `${dirname(process.execPath)}:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin`;
const UNITS = 'etc/systemd/system';

/** A real systemd in namespaces of its own, with no network but loopback. It needs root. */
export class SystemdMachine {
  readonly dir = mkdtempSync(join(tmpdir(), 'offshoot-systemd-'));
  private child?: ChildProcess;

  /** Before `boot`, whose machine sees `etc/` and `opt/`. */
  write(path: string, text: string): void {
    mkdirSync(dirname(join(this.dir, path)), { recursive: true });
    writeFileSync(join(this.dir, path), text);
  }

  async boot(): Promise<void> {
    for (const target of ['sysinit', 'basic', 'multi-user']) {
      this.write(`${UNITS}/${target}.target`, '[Unit]\nDefaultDependencies=no\n');
    }
    const common = `StandardOutput=append:/var/log/units\nEnvironment=PATH=${PATH}`;
    this.write(`${UNITS}/service.d/test.conf`, `[Service]\n${common}\n`);
    const script = join(checkoutRoot(), 'e2e/deploy/systemd-machine.sh');
    const words = ['--kill-child', '--mount-proc', 'sh', script, this.dir, basename(this.dir)];
    const child = spawn('unshare', [...NAMESPACES, ...words], {
      stdio: ['ignore', 'ignore', 'inherit'],
    });
    this.child = child;
    await waitFor(
      () =>
        child.exitCode !== null || this.run('systemctl', 'is-active', 'basic.target').then(Boolean),
    );
    if (child.exitCode !== null) throw new Error(`systemd ended with ${child.exitCode}`);
  }

  /** Runs a command in the machine, and returns its stdout. A failure throws. */
  async run(...command: string[]): Promise<string> {
    const init = this.init();
    // Until then its mounts may still be this machine's.
    if (readFileSync(`/proc/${init}/comm`, 'utf8') !== 'systemd\n')
      throw new Error('no systemd yet');
    const words = ['--target', init, ...NAMESPACES, '--cgroup', ...command];
    const env = { PATH, HOME: '/var/tmp', SYSTEMD_IGNORE_CHROOT: '1' };
    return (await exec('nsenter', words, { env })).stdout.trim();
  }

  /** What all its units have printed. */
  log(): string {
    return readFileSync(join(this.dir, 'var/log/units'), 'utf8');
  }

  /** Ends all its processes, as a power cut would. */
  async destroy(): Promise<void> {
    if (this.child?.kill('SIGKILL')) await once(this.child, 'exit');
    const list = join(this.dir, 'cgroups');
    for (const group of existsSync(list) ? readFileSync(list, 'utf8').trim().split('\n') : []) {
      await waitFor(() => exec('find', [group, '-type', 'd', '-delete']));
    }
    rmSync(this.dir, { recursive: true, force: true });
  }

  private init(): string {
    const pid = this.child?.pid;
    return readFileSync(`/proc/${pid}/task/${pid}/children`, 'utf8').trim();
  }
}
