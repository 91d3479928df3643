import type { Sandbox, Step } from '@offshoot/contracts';

/** A sandbox, or one of its steps. */
export interface Line {
  key: string;
  sandbox: Sandbox;
  step?: Step;
  /** Its lane. A line's first branch is one lane further out. */
  lane: number;
  /** The index of the line that it comes from. */
  from?: number;
}

export const keyOf = (sandboxId: string, step?: number) => `${sandboxId} ${step ?? ''}`;

/** A sandbox and those that it descends from, as far as they are known. The oldest is last. */
export function ancestry(sandbox: Sandbox, find: (id: string) => Sandbox | undefined): Sandbox[] {
  const line = [sandbox];
  for (let parent; (parent = find(line.at(-1)?.parentId ?? ''));) line.push(parent);
  return line;
}

/**
 * Lays out `root`, its steps and its forks from top to bottom. A step's last successor stays in its
 * lane, and each other branch comes first, one lane out. `histories` may lack any sandbox.
 */
export function layOut(root: Sandbox, all: Sandbox[], histories: Map<string, Step[]>): Line[] {
  type Node = Pick<Line, 'sandbox' | 'step'>;
  const below = new Map<string, Node[]>();
  const known = new Set<string>();
  for (const [id, steps] of histories) for (const { number } of steps) known.add(keyOf(id, number));
  /** What came from a step that is not known hangs on its sandbox. */
  const hang = (node: Node, id: string, step: number | null) => {
    const key = step !== null && known.has(keyOf(id, step)) ? keyOf(id, step) : keyOf(id);
    const siblings = below.get(key) ?? [];
    below.set(key, siblings);
    siblings.push(node);
  };
  const byAge = all.toSorted((a, b) => a.createdAt.localeCompare(b.createdAt));
  for (const sandbox of byAge)
    if (sandbox.parentId) hang({ sandbox }, sandbox.parentId, sandbox.parentStep);
  for (const sandbox of byAge) {
    for (const step of histories.get(sandbox.id) ?? [])
      hang({ sandbox, step }, sandbox.id, step.parent);
  }

  // A history may be thousands of steps deep, so this does not recurse.
  const lines: Line[] = [];
  const todo: Omit<Line, 'key'>[] = [{ sandbox: root, lane: 0 }];
  for (let next; (next = todo.pop());) {
    const key = keyOf(next.sandbox.id, next.step?.number);
    const from = lines.push({ ...next, key }) - 1;
    for (const [index, node] of (below.get(key) ?? []).toReversed().entries()) {
      todo.push({ ...node, from, lane: next.lane + (index === 0 && node.step ? 0 : 1) });
    }
  }
  return lines;
}

/** For each line, the lanes that pass it on their way to a later one. */
export function passingLanes(lines: Line[]): number[][] {
  const lastOf = new Map<number, number>();
  lines.forEach(({ from }, index) => from !== undefined && lastOf.set(from, index));
  let open: { lane: number; until: number }[] = [];
  return lines.map(({ lane }, index) => {
    open = open.filter(({ until }) => until > index);
    const passing = open.map((it) => it.lane);
    const until = lastOf.get(index);
    if (until !== undefined) open.push({ lane, until });
    return passing;
  });
}
