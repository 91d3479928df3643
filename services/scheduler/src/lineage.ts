import { vmmIdentity, type Sandbox } from '@offshoot/contracts';
import * as z from 'zod';

const saved = z.object({
  id: z.string(),
  originId: z.string(),
  capturedAt: z.string(),
  /** Rises along the sandbox's history, whatever its nodes' clocks say. */
  number: z.number(),
  /** What captured it. Until it is stored, its origin's heartbeat tells. */
  vmm: vmmIdentity.optional(),
  diskOnly: z.literal(true).optional(),
  /** The step that the sandbox was at, if it keeps history. */
  step: z.number().optional(),
});
export type Saved = z.infer<typeof saved>;

/**
 * The snapshots that a sandbox needs. Only one that is entered here can become `stored`, and a
 * recovery takes out those that it abandons. Part of a stored format.
 */
export const lineage = z.object({
  latest: saved.nullable(),
  /** An earlier one on its way to the store. Were each to displace the last, none might arrive. */
  uploading: saved.nullable(),
  stored: saved.nullable(),
});
export type Lineage = z.infer<typeof lineage>;

export const NO_SNAPSHOTS: Lineage = { latest: null, uploading: null, stored: null };

export const isStored = ({ latest, stored }: Lineage) =>
  latest !== null && latest.id === stored?.id;

/** Those that the store does not have yet, oldest first. */
export const unstored = (of: Lineage): Saved[] =>
  isStored(of) ? [] : [of.uploading, of.latest].filter((each) => each !== null);

export function withLatest(before: Lineage, snapshot: Omit<Saved, 'number'>): Lineage {
  if (before.latest?.id === snapshot.id) return before;
  const latest = {
    step: before.latest?.step,
    ...snapshot,
    number: (before.latest?.number ?? 0) + 1,
  };
  return { latest, uploading: unstored(before)[0] ?? null, stored: before.stored };
}

/** Gives `before` itself if it does not wait for that snapshot. */
export function withStored(before: Lineage, id: string, vmm?: Saved['vmm']): Lineage {
  const snapshot = unstored(before).find((each) => each.id === id);
  if (!snapshot) return before;
  return { ...before, uploading: null, stored: { ...snapshot, vmm: vmm ?? snapshot.vmm } };
}

export const backToStored = ({ stored }: Lineage): Lineage => ({
  latest: stored,
  uploading: null,
  stored,
});

/** What callers see of it. */
export function publicFields(
  of: Lineage,
): Pick<Sandbox, 'snapshotId' | 'durability' | 'stored' | 'diskOnly'> {
  const { latest, stored } = of;
  return {
    snapshotId: latest?.id ?? null,
    diskOnly: latest?.diskOnly ?? false,
    durability: latest && (isStored(of) ? 'store' : 'node'),
    stored: stored && { snapshotId: stored.id, capturedAt: stored.capturedAt },
  };
}
