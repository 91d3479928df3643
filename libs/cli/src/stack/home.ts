import { chmodSync, existsSync, mkdirSync, readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { homeDir } from '@offshoot/assets';

/** Where one stack keeps each thing. */
export class Home {
  constructor(readonly dir: string = homeDir()) {}

  /** Credentials, ports and the node count, which outlive a stop. */
  get settingsFile(): string {
    return this.path('stack.json');
  }

  /** The processes of the present run. */
  get runFile(): string {
    return this.path('run.json');
  }

  logFile(name: string): string {
    return this.path('logs', `${name}.log`);
  }

  path(...names: string[]): string {
    return join(this.dir, ...names);
  }

  /** Makes the folder, private. One that others use, such as /tmp, is refused and left as it is. */
  prepare(): void {
    try {
      mkdirSync(this.dir, { recursive: true, mode: 0o700 });
    } catch (cause) {
      throw new Error(`OFFSHOOT_HOME cannot be made: ${(cause as Error).message}`, { cause });
    }
    // Read before the mode: a simultaneous `up` adds files only after it has set that.
    const isOurs = readdirSync(this.dir).length === 0 || existsSync(this.settingsFile);
    if ((statSync(this.dir).mode & 0o077) !== 0) {
      if (!isOurs) {
        throw new Error(
          `${this.dir} holds other files and is open to other users: ` +
            'set OFFSHOOT_HOME to a folder of its own',
        );
      }
      chmodSync(this.dir, 0o700);
    }
    mkdirSync(this.path('logs'), { recursive: true, mode: 0o700 });
  }
}
