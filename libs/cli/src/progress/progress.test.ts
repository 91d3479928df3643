import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { sizeText } from '../output';
import { barLines } from './bars';
import { Display } from './display';

const bar = (id, state, doneBytes = 0, totalBytes = null) => ({
  id,
  label: id,
  state,
  doneBytes,
  totalBytes,
});

/** A fake terminal that knows only the sequences that a display may send. */
function fakeScreen(isTTY) {
  const rows = [];
  const write = (text) => {
    // eslint-disable-next-line no-control-regex
    const [, up = 0, rest] = /^(?:\r\x1b\[(\d+)A\x1b\[J)?(.*)$/s.exec(text);
    const lines = rest.replace('\x1b[?7l', '').replace('\x1b[?7h', '').split('\n');
    expect(lines.pop()).toBe('');
    expect(lines.join('')).not.toMatch(/\p{Cc}/u);
    rows.splice(rows.length - up, up, ...lines);
  };
  return { rows, display: new Display({ isTTY, columns: 80, rows: 10, write }, 'xterm') };
}

describe('bars', () => {
  it('show each state', () => {
    const bars = [
      bar('a', 'cached'),
      bar('b', 'done', 9, 2048),
      bar('c', 'running', 512, 1024),
      bar('boot', 'running'),
      bar('e', 'waiting'),
    ];
    expect(barLines(bars, 80, 10)).toEqual([
      'a    [====================] cached',
      'b    [====================] done, 2.0 KiB',
      'c    [==========>         ] 512 B / 1.0 KiB',
      'boot [<=>                 ]',
      'e    [                    ] waiting',
    ]);
    expect([0, 999, 1023, 5 * 2 ** 30].map(sizeText)).toEqual([
      '0 B',
      '999 B',
      '1.0 KiB',
      '5.0 GiB',
    ]);
  });

  it('put running work first when rows are short', () => {
    const bars = [bar('a', 'done'), bar('b', 'done'), bar('c', 'running', 1)];
    expect(barLines(bars, 30, 2)).toEqual(['c 1 B', 'and 2 more']);
  });

  it('fit any terminal, whatever their labels and numbers', () => {
    const any = fc.record({
      id: fc.string(),
      label: fc.string({ unit: 'binary', maxLength: 200 }),
      state: fc.constantFrom('waiting', 'running', 'done', 'cached'),
      doneBytes: fc.integer(),
      totalBytes: fc.option(fc.nat()),
    });
    const fits = (bars, columns, rows, frame) => {
      const lines = barLines(bars, columns, rows, frame);
      return (
        lines.length <= rows &&
        lines.every((line) => [...line].length < columns && !/\p{Cc}/u.test(line))
      );
    };
    fc.assert(
      fc.property(fc.array(any), fc.integer({ min: 1, max: 200 }), fc.nat(8), fc.nat(), fits),
      { seed: 1 },
    );
  });
});

describe('a display', () => {
  it("keeps its bars below the lines, which no guest's output can upset", () => {
    const { rows, display } = fakeScreen(true);
    display.bars('job', [bar('layer', 'running', 1, 2)]);
    display.draw();
    display.line('step\n1\x1b[2J');
    display.output(
      '\x1b[31mred\x1b[0m\r\n\x1b[5A\x1b]0;title\x07up\n10%\r90%\rall\tdone\n\x9b\x1b',
    );
    display.draw();
    display.output('[1mhalf');
    display.draw();
    expect(rows.slice(0, 4)).toEqual([
      'step\\u000a1\\u001b[2J',
      '  | red',
      '  | up',
      '  | all    done',
    ]);
    expect(rows.slice(4)).toEqual([
      expect.stringMatching(/half$/),
      expect.stringMatching(/^layer \[=+> +\] 1 B/),
    ]);
    display.bars('job', [bar('layer', 'done', 2, 2), bar('boot', 'running')]);
    display.close();
    expect(rows.slice(4)).toEqual([expect.stringMatching(/half$/), 'layer: done, 2 B']);
  });

  it('tells each end once, in a plain line, where there is no terminal', () => {
    const { rows, display } = fakeScreen(false);
    for (const state of ['waiting', 'running', 'done', 'done']) {
      display.bars('job', [bar('a', 'cached'), bar('b', state, 1, 2)]);
      display.draw();
    }
    display.close();
    expect(rows).toEqual(['a: cached', 'b: done, 2 B']);
  });
});
