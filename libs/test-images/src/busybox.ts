import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import type { Entry } from './tar';

/** Where Debian's `busybox-static` puts it. */
const BUSYBOX = '/bin/busybox';

/** A root filesystem of 2 MiB: every applet in /bin, and the users `root` and `app` (1000). */
export function busybox(): Entry[] {
  const applets = execFileSync(BUSYBOX, ['--list'], { encoding: 'utf8' }).trim().split('\n');
  return [
    ...['bin/', 'etc/', 'home/', 'root/'].map((path) => ({ path })),
    { path: 'tmp/', mode: 0o1777 },
    { path: 'home/app/', uid: 1000, gid: 1000 },
    { path: 'bin/busybox', data: readFileSync(BUSYBOX), mode: 0o755 },
    ...applets
      .filter((name) => name !== 'busybox')
      .map((name): Entry => ({ path: `bin/${name}`, type: 'symlink', target: 'busybox' })),
    {
      path: 'etc/passwd',
      data: 'root:x:0:0:root:/root:/bin/sh\napp:x:1000:1000:app:/home/app:/bin/sh\n',
    },
    { path: 'etc/group', data: 'root:x:0:\napp:x:1000:\n' },
  ];
}
