import { spawnSync } from 'node:child_process';
import { say } from './progress';

/** For an account that has no user namespaces. It says why, and has sudo ask for its password now. */
export function requireSudo(purpose: string): void {
  say(
    `using sudo ${purpose}, and this account cannot make a user namespace with the ids of /etc/subuid`,
  );
  // sudo asks on the terminal. Blocking meanwhile keeps other steps' progress off its prompt.
  if (spawnSync('sudo', ['true'], { stdio: ['inherit', 2, 2] }).status !== 0) {
    throw new Error('it needs root, sudo, or user namespaces with a range in /etc/subuid');
  }
}
