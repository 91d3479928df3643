import type { Sandbox } from '@offshoot/contracts';
import { useEffect, useMemo, useRef, useState } from 'preact/hooks';
import { call, pagesOf } from '../shell/api';
import { useAction, useLoad } from '../shell/hooks';
import { goTo, leadFromHere } from '../shell/route';
import { count, dollars, labelsOf, mib, moment, shown } from '../shell/text';
import { Problem, State } from '../widgets/notices';
import { Rows } from '../widgets/rows';
import { stateOf, useFleet, type Fleet } from './fleet';

const COSTS_EVERY_MS = 10_000;
const STATES = ['running', 'paused', 'parked', 'lost'];
const HEADINGS = ['Sandbox', 'State', 'Template', 'Node', 'Size', 'Created', 'Cost', 'Labels'];

/** By sandbox, since the oldest that there still is. */
async function costsOf(fleet: Fleet, signal: AbortSignal): Promise<Map<string, number>> {
  const costs = new Map<string, number>();
  let [from, to]: (string | undefined)[] = [];
  for (const { createdAt } of fleet.sandboxes.values())
    if (!from || createdAt < from) from = createdAt;
  if (!from) return costs;
  const ask = (after?: string) =>
    call('usage.report', { by: ['sandbox'], from, to, after }, signal);
  for await (const page of pagesOf(ask)) {
    ({ to } = page);
    for (const { group, costUsd } of page.rows) costs.set(group[0] ?? '', Number(costUsd));
  }
  return costs;
}

const wordsOf = (it: Sandbox) =>
  `${it.id} ${it.template} ${it.nodeId} ${it.group?.id ?? ''} ${labelsOf(it.labels)}`.toLowerCase();

export function SandboxList({ fleet }: { fleet: Fleet }) {
  const version = useFleet(fleet);
  const [[text, state, order], setView] = useState(['', '', 'created']);
  const isEmpty = fleet.sandboxes.size === 0;
  const costs = useLoad(
    (signal) => costsOf(fleet, signal),
    [fleet.isListed, isEmpty],
    COSTS_EVERY_MS,
  );
  const costOf = ({ id }: Sandbox) => costs.value?.get(id);

  const { rows, totals } = useMemo(() => {
    const all = [...fleet.sandboxes.values()];
    const words = text.toLowerCase().split(' ').filter(Boolean);
    const rows = all
      .filter((it) => !state || stateOf(it) === state)
      .filter((it) => words.every((word) => wordsOf(it).includes(word)))
      .sort((a, b) => Number(a.createdAt < b.createdAt) - Number(a.createdAt > b.createdAt));
    if (order === 'cost') rows.sort((a, b) => (costOf(b) ?? 0) - (costOf(a) ?? 0));
    const totals = STATES.map((name) => all.filter((it) => stateOf(it) === name).length);
    return { rows, totals };
  }, [version, text, state, order, costs.value]);

  const filter = useRef<HTMLInputElement>(null);
  useEffect(() => {
    const onKey = (event: KeyboardEvent) => {
      if (event.key !== '/' || event.target instanceof HTMLInputElement) return;
      event.preventDefault();
      filter.current?.focus();
    };
    addEventListener('keydown', onKey);
    return () => removeEventListener('keydown', onKey);
  }, []);

  return (
    <>
      <div class="bar">
        <h1>Sandboxes</h1>
        <span role="status" class="dim">
          {count(rows.length)} of {count(fleet.sandboxes.size)}
          {fleet.isListed ? '' : ', and loading'}
        </span>
        <input
          ref={filter}
          type="search"
          aria-label="Filter"
          placeholder="Filter ( / )"
          value={text}
          onInput={({ currentTarget }) => setView([currentTarget.value, state, order])}
        />
        <select
          aria-label="State"
          onChange={({ currentTarget }) => setView([text, currentTarget.value, order])}
        >
          <option value="">Any state</option>
          {STATES.map((name, index) => (
            <option value={name}>
              {name} ({count(totals[index] ?? 0)})
            </option>
          ))}
        </select>
        <select
          aria-label="Order"
          onChange={({ currentTarget }) => setView([text, state, currentTarget.value])}
        >
          <option value="created">Newest first</option>
          <option value="cost">Costliest first</option>
        </select>
        <NewSandbox fleet={fleet} />
      </div>
      {costs.error && <p class="dim">Costs are not shown: {shown(costs.error)}</p>}
      <Rows
        label="Sandboxes"
        class="sandboxes"
        headings={HEADINGS}
        rows={rows}
        keyOf={({ id }) => id}
        empty={fleet.isListed ? 'No sandboxes.' : ''}
        onOpen={({ id }) => goTo('sandboxes', id)}
        cellsOf={(it) => [
          <code>{it.id}</code>,
          <State name={stateOf(it)} />,
          shown(it.template),
          it.nodeId,
          `${it.vcpus} CPU, ${mib(it.memoryMib)}`,
          moment(it.createdAt),
          costs.value ? dollars(costOf(it) ?? 0) : '',
          shown(labelsOf(it.labels)),
        ]}
      />
    </>
  );
}

function NewSandbox({ fleet }: { fleet: Fleet }) {
  const [template, setTemplate] = useState('base');
  const { run, isBusy, error } = useAction();
  const create = (event: Event) => {
    event.preventDefault();
    run(async () => {
      const lead = leadFromHere();
      const made = await call('sandbox.create', { template: template.trim(), history: true });
      fleet.enter(made);
      lead('sandboxes', made.id);
    });
  };
  return (
    <form class="end" onSubmit={create}>
      <Problem error={error} />
      <input
        aria-label="Template"
        value={template}
        required
        size={14}
        onInput={({ currentTarget }) => setTemplate(currentTarget.value)}
      />
      <button class="primary" aria-busy={isBusy}>
        {isBusy ? 'Starting…' : 'New sandbox'}
      </button>
    </form>
  );
}
