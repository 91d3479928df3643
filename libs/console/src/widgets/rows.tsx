import type { ComponentChildren } from 'preact';
import { useId, useLayoutEffect, useRef, useState } from 'preact/hooks';

/** As style.css has it. */
export const ROW_PX = 32;
const SPARE_ROWS = 8;

interface Props<Row> {
  label: string;
  /** Its columns are set by this class. */
  class: string;
  headings: string[];
  rows: Row[];
  empty?: string;
  /** The key of the row that is open. */
  chosen?: string;
  keyOf: (row: Row) => string;
  cellsOf: (row: Row) => ComponentChildren[];
  onOpen: (row: Row) => void;
}

/** A table of any length: only the rows in view are drawn. It is one tab stop, with arrows and Enter. */
export function Rows<Row>(props: Props<Row>) {
  const { rows, keyOf, onOpen, chosen } = props;
  const [id, box] = [useId(), useRef<HTMLDivElement>(null)];
  const [top, setTop] = useState(0);
  // By key, so that it stays on its row while others come and go.
  const activeKey = useRef(chosen);
  const [, redraw] = useState<string>();
  // A second key may come before the next drawing.
  const setActiveKey = (key: string) => redraw((activeKey.current = key));
  const findActive = () =>
    Math.max(
      0,
      rows.findIndex((row) => keyOf(row) === activeKey.current),
    );
  const active = findActive();

  function reveal(index: number) {
    if (!box.current) return;
    const { scrollTop, clientHeight } = box.current;
    const least = (index + 2) * ROW_PX - clientHeight;
    box.current.scrollTop = Math.min(index * ROW_PX, Math.max(scrollTop, least));
  }
  useLayoutEffect(() => reveal(active), []);

  function onKeyDown(event: KeyboardEvent) {
    const page = Math.floor((box.current?.clientHeight ?? 0) / ROW_PX) - 1;
    const moves: Record<string, number> = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      Home: -Infinity,
      End: Infinity,
      Enter: 0,
      ' ': 0,
    };
    const move = moves[event.key];
    const index = Math.max(0, Math.min(rows.length - 1, findActive() + (move ?? 0)));
    const row = rows[index];
    if (move === undefined || row === undefined) return;
    event.preventDefault();
    setActiveKey(keyOf(row));
    reveal(index);
    if (move === 0) onOpen(row);
  }

  const first = Math.max(0, Math.floor(top / ROW_PX) - SPARE_ROWS);
  const drawn = rows.slice(first, first + Math.ceil(innerHeight / ROW_PX) + 2 * SPARE_ROWS);
  return (
    <div
      ref={box}
      role="grid"
      class={`rows ${props.class}`}
      tabIndex={0}
      aria-label={props.label}
      aria-rowcount={rows.length + 1}
      aria-activedescendant={rows.length > 0 ? `${id}-${active}` : undefined}
      onKeyDown={onKeyDown}
      onScroll={({ currentTarget }) => setTop(currentTarget.scrollTop)}
    >
      <div role="row" class="headings" aria-rowindex={1}>
        {props.headings.map((heading) => (
          <span role="columnheader">{heading}</span>
        ))}
      </div>
      <div role="rowgroup" style={{ height: `${rows.length * ROW_PX}px` }}>
        {drawn.map((row, offset) => (
          <div
            role="row"
            key={keyOf(row)}
            id={`${id}-${first + offset}`}
            aria-rowindex={first + offset + 2}
            aria-selected={keyOf(row) === chosen}
            class={first + offset === active ? 'active' : ''}
            style={{ top: `${(first + offset) * ROW_PX}px` }}
            onClick={() => (setActiveKey(keyOf(row)), onOpen(row))}
          >
            {props.cellsOf(row).map((cell) => (
              <span role="gridcell">{cell}</span>
            ))}
          </div>
        ))}
      </div>
      {rows.length === 0 && <p class="dim">{props.empty}</p>}
    </div>
  );
}
