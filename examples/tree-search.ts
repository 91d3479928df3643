// Repairs a broken repository by a greedy tree search: fork, try a patch in each copy, grade, keep the best.
//   eval "$(npx offshoot env)" && npx tsx examples/tree-search.ts
import { readdir, readFile } from 'node:fs/promises';
import { fileURLToPath } from 'node:url';
import { Offshoot, type SandboxHandle } from '@offshoot/sdk';

const local = (path: string) => fileURLToPath(new URL(`repair/${path}`, import.meta.url));

interface Branch {
  sandbox: SandboxHandle;
  applied: string[];
  reward: number;
}

/** The agent never sees the tests. Only its repository reaches the verifier, in a fresh sandbox. */
async function graded(sandbox: SandboxHandle, applied: string[]): Promise<Branch> {
  const { reward, cause } = await sandbox.grade(['python3', '/grader/score.py'], {
    folder: local('hidden'),
    paths: ['/repo'],
    env: { PYTHONPATH: '/repo' },
  });
  if (reward === null) throw new Error(`the platform failed: ${cause}`);
  console.error(`${reward.toFixed(2)}  ${applied.join(' + ') || 'as it came'}`);
  return { sandbox, applied, reward };
}

/** A model would write these. */
const candidates = await readdir(local('patches'));

async function search(node: Branch): Promise<Branch> {
  const untried = candidates.filter((name) => !node.applied.includes(name));
  if (node.reward === 1 || untried.length === 0) return node;
  await using forks = await node.sandbox.fork({ count: untried.length });
  const children = await Promise.all(
    forks.map(async (fork, index) => {
      const name = untried[index] ?? '';
      const stdin = await readFile(local(`patches/${name}`));
      await fork.exec(['git', 'apply'], { cwd: '/repo', stdin, check: true });
      return graded(fork, [...node.applied, name]);
    }),
  );
  const best = children.reduce((a, b) => (b.reward > a.reward ? b : a));
  return best.reward > node.reward ? await search(best) : node;
}

await using offshoot = await Offshoot.connect();
await using root = await offshoot.sandbox.create({ template: 'base' });
await root.writeFile('/repo/stats.py', await readFile(local('repo/stats.py')));
const { applied, reward } = await search(await graded(root, []));
console.log(`Reward ${reward} with ${applied.join(' + ')}`);
