import type { NodeStatus } from '@offshoot/contracts';
import { useState } from 'preact/hooks';
import { call } from '../shell/api';
import { useLoad } from '../shell/hooks';
import { count, mib, percent, shown, size } from '../shell/text';
import { Facts, Problem, State } from '../widgets/notices';
import { Rows } from '../widgets/rows';

const EVERY_MS = 2000;
const HEADINGS = [
  'Node',
  'State',
  'Sandboxes',
  'Memory in use',
  'Guests promised',
  'Guests private',
  'Shared',
  'Cache hits',
  'Load',
];

const Meter = ({ part, whole }: { part: number; whole: number }) => (
  <>
    <meter max={whole} value={part} aria-hidden /> {percent(part, whole)}
  </>
);

function cellsOf(node: NodeStatus) {
  const { guestMemory: guests, cache, memoryTotalMib } = node;
  return [
    node.id,
    <State name={node.state} />,
    `${count(node.sandboxes)} of ${count(node.maxSandboxes)}`,
    <Meter part={memoryTotalMib - node.memoryAvailableMib} whole={memoryTotalMib} />,
    guests && mib(guests.promisedMib),
    guests && mib(guests.privateMib),
    guests && <Meter part={guests.sharedMib} whole={guests.sharedMib + guests.privateMib} />,
    cache && <Meter part={cache.hits} whole={cache.hits + cache.misses} />,
    node.load.toFixed(2),
  ];
}

export function Nodes() {
  const { value, error } = useLoad((signal) => call('node.list', {}, signal), [], EVERY_MS);
  const [chosenId, choose] = useState<string>();
  const node = value?.nodes.find(({ id }) => id === chosenId) ?? value?.nodes[0];
  return (
    <>
      <div class="bar">
        <h1>Nodes</h1>
        <Problem error={error} />
      </div>
      <Rows
        label="Nodes"
        class="nodes"
        headings={HEADINGS}
        rows={value?.nodes ?? []}
        chosen={node?.id}
        keyOf={({ id }) => id}
        onOpen={({ id }) => choose(id)}
        cellsOf={cellsOf}
      />
      {node && (
        <section class="card" aria-label="Details">
          <h2>{node.id}</h2>
          <Facts
            of={{
              Runs: shown(
                `${node.vmm.name} ${node.vmm.version} with ${node.vmm.accelerator} and ${node.frontEnd}: ${node.reason}`,
              ),
              'No network': node.offline && shown(node.offline),
              Memory: `${mib(node.memoryAvailableMib)} of ${mib(node.memoryTotalMib)} available`,
              Sharing:
                node.guestMemory &&
                `its VMMs map ${mib(node.guestMemory.sharedMib)} from snapshots and programs, whose pages the host holds once`,
              Cache:
                node.cache &&
                `${size(node.cache.bytes)} of ${size(node.cache.maxBytes)}; ${count(node.cache.hits)} hits and ${count(node.cache.misses)} misses`,
              Disk:
                node.diskAvailableMib === null
                  ? null
                  : `${mib(node.diskAvailableMib)} available; ${count(node.pendingUploads)} uploads pending`,
            }}
          />
        </section>
      )}
    </>
  );
}
