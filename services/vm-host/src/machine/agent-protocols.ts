import { OffshootError } from '@offshoot/contracts';

/** The first that has a network, volumes and `usage`. */
export const VOLUMES_PROTOCOL = 3;

/** The first that tells what its programs do, and that can be graded and compared. */
export const EPISODES_PROTOCOL = 5;

export const TRIM_PROTOCOL = 6;

export function requireEpisodes(agentProtocol: number): void {
  if (agentProtocol >= EPISODES_PROTOCOL) return;
  const why = "the sandbox's guest agent is from before grading and diffs";
  throw new OffshootError(
    'unsupported',
    `${why}; a disk-only pause and a resume give it a new one`,
  );
}
