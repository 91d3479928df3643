import { api } from '@offshoot/contracts';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { evaluateStage, settingsOf, startOf } from './evaluate';
import { parseDockerfile } from './parse';
import { planBuild } from './plan';
import { parseSteps } from './steps';
import { applyMode } from './values';

const BASE = settingsOf({
  defaults: { env: { LANG: 'C' } },
  config: {
    entrypoint: ['init'],
    cmd: ['repl'],
    shell: null,
    labels: { a: '1' },
    ports: [],
    onBuild: [],
  },
});

/** The target's actions and settings, with every image standing for BASE. */
function evaluate(instructions, options = {}) {
  const plan = planBuild(instructions, options);
  const done = new Map();
  for (const stage of plan.stages) {
    const base = stage.base.kind === 'stage' ? done.get(stage.base.index).settings : BASE;
    done.set(stage.index, evaluateStage(plan, stage, base));
  }
  const { steps, settings } = [...done.values()].at(-1);
  return {
    plan,
    ...settings,
    start: startOf(settings),
    actions: steps.flatMap((s) => s.action ?? []),
  };
}
const file = (text, options?) => evaluate(parseDockerfile(text), options);
const list = (steps) =>
  parseSteps(
    'base',
    api['template.build'].request.parse({ name: 'a', from: 'base', steps }).steps!,
  );
const stage = (text, options?) => file(`FROM base\n${text}`, options);
const commands = (text) =>
  stage(text).actions.map(({ program }) => program.argv?.at(-1) ?? program);

describe('syntax', () => {
  test('continuations pass over comments and empty lines, in any letter case', () => {
    expect(commands('  run a \\  \n  # why\n\n  b # kept\nRun c\\\\\nRUN d\\')).toEqual([
      'a   b # kept',
      'c\\\\',
      'd',
    ]);
  });

  test('directives count only at the top', () => {
    const body = 'FROM base\nWORKDIR /a\\b`\nc';
    expect(file(`#syntax=docker/dockerfile:1.7\n# ESCAPE = \`\n${body}`).cwd).toBe('/a\\bc');
    expect(() => file(`# note\n# escape=\`\n${body}`)).toThrow('line 5: "c" is not an instruction');
  });

  test('exec and shell forms', () => {
    const { actions } = stage(`RUN ["a", "$b"]\nRUN [ -f x ]\nSHELL ["bash", "-ec"]\nRUN ['a']`);
    expect(actions.map(({ program }) => program.argv)).toEqual([
      ['a', '$b'],
      ['/bin/sh', '-c', '[ -f x ]'],
      ['bash', '-ec', "['a']"],
    ]);
  });

  test.each([
    ['RUN <<EOF\n# $a \\\n\n b\nEOF', '# $a \\\n\n b\n'],
    ['RUN <<-"EOF"\n\t\ta\n\tEOF', 'a\n'],
    ['RUN << EOF\na\n EOF\nEOF', 'a\n EOF\n'],
    ['RUN <<EOF\n#!/bin/python\na\nEOF', { script: '#!/bin/python\na\n' }],
    ['RUN cat <<A >a && cat 3<<-B\na\nA\n\tb\n\tB', 'cat <<A >a && cat 3<<-B\na\nA\n\tb\nB'],
    ['RUN echo "<<A" $((1 << 2)) <<<a', 'echo "<<A" $((1 << 2)) <<<a'],
  ])('the heredoc in %j', (text, command) => {
    expect(commands(`${text}\nRUN next`)).toEqual([command, 'next']);
  });

  test('a file saved on Windows reads like a clean one', () => {
    const text =
      '# escape=\\\nFROM base\nENV a=1 \\\n b=2\nRUN <<E\n#!/bin/sh\nE\nCOPY <<E /f\n$a\nE\n';
    expect(parseDockerfile(`\uFEFF${text.replaceAll('\n', '\r\n')}`)).toEqual(
      parseDockerfile(text),
    );
  });
});

describe('variables', () => {
  test('ENV takes both forms, and one line sees the values from before it', () => {
    const { env } = stage(
      'ENV a=1 b="x y" c=\nENV a=2 d=$a\nENV e  the "rest"  $a\nENV PATH=/x:$PATH',
    );
    expect(Object.fromEntries(env)).toEqual({
      LANG: 'C',
      a: '2',
      b: 'x y',
      c: '',
      d: '1',
      e: 'the rest  2',
      PATH: expect.stringMatching(/^\/x:.*:\/bin$/),
    });
  });

  test('an ARG reaches RUN and later stages of its line, and never the template', () => {
    const { plan, env, actions } = file(
      `ARG G=global HIDDEN=1 IMAGE=img:\${G}
      FROM base AS other
      ARG OTHER=1
      FROM --platform=$BUILDPLATFORM $IMAGE AS parent
      ARG G GIVEN=default UNSET TARGETARCH
      FROM parent
      ARG D=$G-$HIDDEN E=1
      ENV E=2
      RUN true`,
      { args: { GIVEN: '$given', OTHER: '2', TYPO: '1' } },
    );
    const { PATH, ...seen } = actions[0].env;
    expect(seen).toEqual({
      LANG: 'C',
      G: 'global',
      GIVEN: '$given',
      TARGETARCH: 'amd64',
      D: 'global-',
      E: '2',
    });
    expect([...env.keys()]).toEqual(['LANG', 'E']);
    expect(plan.stages[0].base).toEqual({ kind: 'image', name: 'img:global' });
    expect(plan.unusedArgs).toEqual(['TYPO']);
  });
});

test('only the stages that the target needs are planned', () => {
  const text =
    'FROM a AS A\nFROM b AS b\nFROM scratch AS c\nCOPY --from=0 / /\nFROM C\nCOPY --from=x/y / /';
  const indexes = (target?) => file(text, { target }).plan.stages.map(({ index }) => index);
  expect([indexes(), indexes('B'), indexes('c')]).toEqual([[0, 2, 3], [1], [0, 2]]);
  expect(file(text).actions[0].from).toEqual({ kind: 'image', name: 'x/y' });
  expect(() => indexes('d')).toThrow('no stage is named "d"');
});

test('of stages with one name, the later wins', () => {
  const text = 'FROM a AS x\nFROM b AS X\nFROM x AS x\nFROM c\nCOPY --from=x / /';
  const indexes = (target?) => file(text, { target }).plan.stages.map(({ index }) => index);
  expect([indexes(), indexes('x')]).toEqual([
    [1, 2, 3],
    [1, 2],
  ]);
});

test("EXPOSE drops a mapping's host side", () => {
  const { config } = stage('EXPOSE 8080:80 127.0.0.1::53/udp [::1]:1-2:3-4 1-9:5');
  expect(config.ports).toEqual(['80/tcp', '53/udp', '3-4/tcp', '5/tcp']);
});

test.each([
  ['ADD https://u:p@w@h/@a/f?token=S /f', 'ADD https://h/@a/f?… /f'],
  ['ADD ["http://h/a?S","http://u:pw@h/b","/"]', 'ADD ["http://h/a?…","http://h/b","/"]'],
  [`ARG U=https://u:${'p'.repeat(300)}@h/f`, 'ARG U=https://h/f'],
])("summary %# has no URL's login or query", (line, summary) => {
  expect(parseDockerfile(line)[0].summary).toBe(summary);
});

test('WORKDIR, USER and the metadata', () => {
  const built =
    stage(`WORKDIR /a\nUSER me:us\nWORKDIR ../b/./c/\nLABEL "x y"=$LANG\nMAINTAINER A <a@b>
    ARG P="80 53/UDP"\nEXPOSE $P 80/tcp 90-99`);
  expect(built.actions).toEqual([
    { kind: 'mkdir', path: '/a' },
    { kind: 'mkdir', path: '/b/c', user: 'me:us' },
  ]);
  expect(built.config.ports).toEqual(['80/tcp', '53/udp', '90-99/tcp']);
  expect(built.config.labels).toEqual({
    a: '1',
    'x y': 'C',
    'org.opencontainers.image.authors': 'A <a@b>',
  });
});

test.each([
  ['RUN true', null],
  ['CMD ["serve"]', ['init', 'serve']],
  ['ENTRYPOINT ["main"]', ['main']],
  ['CMD ["arg"]\nENTRYPOINT ["main"]', ['main', 'arg']],
  ['ENTRYPOINT [""]\nCMD serve $x', ['/bin/sh', '-c', 'serve $x']],
  ['ENTRYPOINT []', null],
])('the start command of %j', (text, start) => expect(stage(text).start).toEqual(start));

test('COPY and ADD', () => {
  const sum = `sha256:${'0'.repeat(64)}`;
  const { actions } = stage(`ENV U=7\nWORKDIR /w
    COPY --link --chown=$U --chmod="0755" ["../a b", "*.c", "."]
    ADD --checksum=${sum} http://host/d/a%20b.tgz?q x
    COPY <<A <<'B' /etc/\n"$U"\nA\n$U\nB`);
  expect(actions.slice(1)).toMatchObject([
    {
      sources: [{ path: '/a b' }, { path: '/*.c' }],
      destination: '/w',
      intoFolder: true,
      owner: '7:7',
      mode: '0755',
      link: true,
      unpacks: false,
      from: null,
    },
    { sources: [{ name: 'a b.tgz', checksum: sum }], destination: '/w/x', intoFolder: false },
    {
      sources: [
        { name: 'A', text: '"7"\n' },
        { name: 'B', text: '$U\n' },
      ],
    },
  ]);
});

test.each([
  ['4750', 0o644, false, 0o4750],
  ['+x', 0o644, false, 0o755],
  ['u=rwX,go=rX', 0o600, false, 0o644],
  ['u=rwX,go=rX', 0o600, true, 0o755],
  ['g+s-w,o=', 0o777, false, 0o2750],
])('--chmod=%s', (change, mode, isDirectory, result) => {
  expect(applyMode(change, mode, isDirectory)).toBe(result);
});

test('a list of steps takes its text as it stands', () => {
  const steps = [
    { type: 'env', env: { A: '$LANG "' } },
    { type: 'env', env: { B: "it's $LANG" }, expand: true, noCache: true },
    { type: 'workdir', path: '$A' },
    { type: 'run', command: 'id', user: 'root' },
    { type: 'copy', sources: ['a'], destination: 'b', mode: 0o600 },
  ];
  const instructions = list(steps);
  expect(instructions.map(({ noCache }) => noCache)).toEqual([
    false,
    false,
    true,
    true,
    true,
    true,
  ]);
  expect(evaluate(instructions)).toMatchObject({
    user: undefined,
    actions: [
      { path: '/$A' },
      { user: 'root', env: { A: '$LANG "', B: "it's C" } },
      { destination: '/$A/b', mode: '600' },
    ],
  });
  expect(() => list([{ type: 'user', user: 'a b' }])).toThrow('step 1: "a b" is not USER');
});

describe('refusals', () => {
  test.each([
    ['VOLUME /v', 'VOLUME is not supported'],
    ['healthcheck NONE', 'HEALTHCHECK is not supported'],
    ['ONBUILD RUN a', 'ONBUILD is not supported'],
    ['STOPSIGNAL 9', 'STOPSIGNAL is not supported'],
    ['constructor a', '"constructor" is not an instruction'],
    ['RUN --mount=type=cache,target=/c \\\n a', 'RUN --mount is not supported'],
    ['COPY --parents a b', 'COPY --parents is not supported'],
    ['ADD --from=a a b', 'ADD --from is not supported'],
    ['COPY --chown a b c', '--chown needs a value'],
    ['COPY --link --link a b', '--link is given twice'],
    ['COPY --chmod=999 a b', '--chmod takes a mode'],
    ['COPY --from=$a a b', '--from takes no variable'],
    ['COPY --from=0 a b', '--from="0" must name an earlier stage'],
    ['COPY a', 'COPY needs a source and a destination'],
    ['COPY [a b', 'the pattern "[a" is malformed'],
    ['COPY a <<E\nE', 'a heredoc cannot be the destination'],
    ['COPY http://host/a b', 'COPY takes no URL'],
    ['ADD https://host/a.git#main b', 'a git repository is not supported'],
    ['ADD git@host:a/b c', 'a git repository is not supported'],
    [`ADD --checksum=sha256:${'0'.repeat(64)} a b`, '--checksum goes with an http'],
    ['ADD --checksum=md5:0 http://host/a b', '--checksum takes "sha256:"'],
    ['RUN <<EOF\na', 'no line ends the heredoc "EOF"'],
    ['RUN', 'RUN needs an argument'],
    ['CMD ["a", 1]', 'a JSON array must hold only strings'],
    ['CMD ["\\u0000"]', 'a JSON array must hold no NUL'],
    ['SHELL bash', 'SHELL takes a JSON array'],
    ['ENV a', 'ENV takes NAME=VALUE'],
    ['ENV a=1 b', 'ENV takes NAME=VALUE'],
    ['ENV a=${b', '"${b" lacks a closing }'],
    ['EXPOSE 70000', '"70000" is not a port'],
    ['EXPOSE web:80', '"web:80" is not a port'],
    ['EXPOSE web:80:80', '"web:80:80" is not a port'],
    ['EXPOSE 1-3:1-2', '"1-3:1-2" is not a port'],
    ['RUN echo $((1 << SHIFT ))', 'no line ends the heredoc "SHIFT"'],
    ['ADD https://u:p/w@host/a b', 'a source starts like a URL, but'],
    ['FROM --platform=linux/arm64 a', 'the platform "linux/arm64" is not supported'],
    ['FROM $unset', "the image's name is empty"],
    ['FROM a/B', '"a/B" is not an image reference'],
    ['FROM a b', 'FROM takes an image'],
    ['FROM a AS 1', '"1" cannot name a stage'],
  ])('%j, before any image is known', (text, message) => {
    const plan = () => planBuild(parseDockerfile(`FROM base\n\n# why\n${text}`), {});
    expect(plan).toThrow(`line 4: ${message}`);
  });

  test.each([
    ['# nothing', 'the Dockerfile has no FROM'],
    ['RUN a\nFROM b', 'line 1: only ARG may come before'],
    ['FROM a AS x\nFROM b AS x\nCOPY --from=x a b', 'line 3: --from="x" must name an earlier'],
    ['# syntax=other/frontend\nFROM a', 'line 1: the syntax "other/frontend" is not supported'],
    ['# escape=x', 'line 1: the escape is'],
    ['# escape=`\n# escape=`', 'line 2: the escape directive is given twice'],
    ['# check=error=true', 'line 1: check=error is not supported'],
    ['FROM a\nENV __proto__=1', 'line 2: "__proto__" cannot be a name'],
    ['FROM a\nARG m=8\nCOPY --chmod=$m a b', 'line 3: --chmod takes a mode'],
    [`FROM a\nENV a=12345678\n${'ENV a=$a$a\n'.repeat(40)}`, 'line 16: variables hold 128 KiB'],
    [
      `FROM a\nARG ${Array.from({ length: 1001 }, (_, n) => `a${n}=`).join(' ')}`,
      'line 2: a stage has',
    ],
    ['FROM a\n'.repeat(1001), 'line 1001: a build has at most 1000'],
  ])('file %#', (text, message) => expect(() => file(text)).toThrow(message));

  test('a fuzzed file is built or refused with a line, and nothing else', () => {
    const keyword = fc.constantFrom(
      ...'FROM RUN COPY ADD ENV ARG LABEL USER WORKDIR CMD EXPOSE E #'.split(' '),
    );
    const pieces = [
      'a',
      'a ',
      ' b',
      '=',
      '$',
      '${a',
      '}',
      ':-',
      '##',
      '/',
      '*',
      '[',
      ']',
      '"',
      "'",
      '\\',
      '<<E',
    ];
    const more = [
      '--from=',
      '--chmod=',
      '["a"]',
      ' AS ',
      '\r',
      '\t',
      '😀',
      '80',
      'http://',
      '%',
      '..',
    ];
    const rest = fc.string({ unit: fc.constantFrom(...pieces, ...more), maxLength: 6 });
    let built = 0;
    fc.assert(
      fc.property(fc.array(fc.tuple(keyword, rest), { minLength: 1, maxLength: 3 }), (lines) => {
        try {
          stage(lines.map((line) => line.join(' ').trim()).join('\n'));
          built++;
        } catch (error) {
          expect(error).toMatchObject({
            code: 'invalid_request',
            message: expect.stringMatching(/^line \d+: /),
          });
        }
      }),
      { seed: 1, numRuns: 3000 },
    );
    expect(built).toBeGreaterThan(200);
  });
});
