import type { Bus } from '@offshoot/bus';
import {
  forwarded,
  OffshootError,
  schedulerCalls,
  snapshotStoreCalls,
  type Sandbox,
  type SnapshotManifest,
  type StoredStep,
  type Template,
} from '@offshoot/contracts';
import { fakeImage } from '../fakes';

interface Entry {
  manifest: SnapshotManifest;
  stored: boolean;
  /** The record as the review after its upload saw it. */
  sandbox?: Sandbox;
  /** The step that it was stored as. */
  step?: StoredStep;
}

const sandboxOf = ({ manifest: { origin } }: Entry) =>
  origin.kind === 'pause' || origin.kind === 'checkpoint' ? origin.sandboxId : undefined;

function templateOf({ manifest, stored }: Entry, name: string): Template {
  const { id, nodeId, createdAt, shape } = manifest;
  return {
    id,
    name,
    nodeId,
    createdAt,
    ...shape,
    kind: 'snapshot',
    diskMib: 1,
    source: null,
    sizeBytes: 0,
    labels: {},
    ports: [],
    sandboxId: null,
    durability: stored ? 'store' : 'node',
  };
}

/** Stands in for snapshot-store, in memory. Any name that is no snapshot's means one image. */
export class FakeCatalogue {
  readonly entries = new Map<string, Entry>();

  constructor(private readonly bus: Bus) {
    bus.serve(snapshotStoreCalls.resolve, ({ template }) => {
      const entry = this.named(template);
      if (entry) return { snapshot: entry.manifest, stored: entry.stored };
      return { image: fakeImage(), sizes: {} };
    });
    bus.serve(snapshotStoreCalls.find, ({ template }) => {
      const entry = this.named(template);
      return entry ? templateOf(entry, template) : null;
    });
    bus.serve(forwarded['template.delete'], ({ request }) => {
      const { name } = request as { name: string };
      const entry = this.get(this.named(name)?.manifest.id ?? name);
      this.entries.delete(entry.manifest.id);
      return templateOf(entry, name);
    });
    bus.serve(snapshotStoreCalls.durability, (ids) =>
      ids.map((id) => {
        const entry = this.entries.get(id);
        return entry ? (entry.stored ? 'store' : 'node') : null;
      }),
    );
    bus.serve(snapshotStoreCalls.storedSandboxes, ({ only }) => {
      const latest = new Map(
        [...this.entries.values()].flatMap(({ sandbox, manifest }) =>
          sandbox && (only ?? sandbox.id) === sandbox.id
            ? [[sandbox.id, { sandbox, manifest }] as const]
            : [],
        ),
      );
      return { sandboxes: [...latest.values()], next: null };
    });
  }

  /** A sandbox's pauses and checkpoints, oldest first. */
  of(sandboxId: string): Entry[] {
    return [...this.entries.values()].filter((entry) => sandboxOf(entry) === sandboxId);
  }

  get(snapshotId: string): Entry {
    const entry = this.entries.get(snapshotId);
    if (entry) return entry;
    throw new OffshootError('not_found', `there is no snapshot ${snapshotId}`);
  }

  /** Marks a pause or a checkpoint as uploaded, along with its step if it has one. */
  async store(snapshotId: string): Promise<void> {
    const entry = this.get(snapshotId);
    const { step } = await this.review(sandboxOf(entry) ?? '', snapshotId);
    Object.assign(entry, { stored: true, step });
  }

  /** Asks the scheduler which of them to discard, and does so. */
  async review(sandboxId: string, storing?: string) {
    const entries = this.of(sandboxId);
    const verdict = await this.bus.call(schedulerCalls.review, {
      sandboxId,
      storing,
      snapshots: entries.flatMap(({ manifest, stored, step }) =>
        step ? [] : { manifest, stored },
      ),
      storedSteps: entries.flatMap(({ manifest, step }) => (step ? manifest.id : [])),
    });
    for (const id of verdict.discard) this.entries.delete(id);
    for (const entry of this.of(sandboxId)) {
      if (entry.stored) entry.sandbox ??= verdict.sandbox ?? undefined;
    }
    return verdict;
  }

  private named(name: string): Entry | undefined {
    return [...this.entries.values()].find(
      ({ manifest: { origin } }) => origin.kind === 'named' && origin.name === name,
    );
  }
}
