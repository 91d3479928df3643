import { randomUUID } from 'node:crypto';
import { OffshootError, parseRequest } from '@offshoot/contracts';
import * as z from 'zod';
import type { CallOptions, StreamOptions } from '../types';
import { CommandFailure, type CommandResult } from './command';
import type { ReadOptions } from './files';
import type { ExecOptions, Program } from './sandbox';

/** xdotool decodes text by the locale. */
const ENV = { DISPLAY: ':0', LC_ALL: 'C.UTF-8' };
/** Each character may take eleven of a command's 65,536 words. */
const MAX_TYPED_LENGTH = 5000;
const KEY_DELAY_MS = 12;
/** For a character that the keyboard lacks, xdotool remaps a key. The window must see that in time. */
const BORROWED_KEY_DELAY_MS = 250;
const NO_SUCH_PROGRAM = 127;
/** What scrot and xdotool say, before they have done anything, when X is not running. */
const NO_DISPLAY = /can't open (X )?display/i;
const PNG_SIGNATURE = Buffer.from('\x89PNG\r\n\x1a\n', 'latin1');

const BUTTONS = { left: '1', middle: '2', right: '3' };
const WHEEL = { up: '4', down: '5', left: '6', right: '7' };
/** Common names for keys that X calls otherwise, or spells with capitals. */
const KEY_NAMES = new Map(
  Object.entries({
    enter: 'Return',
    return: 'Return',
    esc: 'Escape',
    escape: 'Escape',
    tab: 'Tab',
    backspace: 'BackSpace',
    delete: 'Delete',
    insert: 'Insert',
    space: 'space',
    up: 'Up',
    down: 'Down',
    left: 'Left',
    right: 'Right',
    home: 'Home',
    end: 'End',
    pageup: 'Prior',
    pagedown: 'Next',
    cmd: 'super',
    win: 'super',
  }),
);

const pixel = z.int().min(0).max(32_767);
const point = z.strictObject({ x: pixel, y: pixel });
const button = z.enum(['left', 'middle', 'right']).default('left');
const call = { signal: z.instanceof(AbortSignal).optional(), traceparent: z.string().optional() };
const clickOptions = z.strictObject({
  ...call,
  at: point.optional(),
  button,
  count: z.int().min(1).max(3).default(1),
});
const dragOptions = z.strictObject({ ...call, from: point, to: point, button });
const scrollOptions = z.strictObject({
  ...call,
  at: point.optional(),
  direction: z.enum(['up', 'down', 'left', 'right']),
  /** Notches of the wheel. */
  amount: z.int().min(1).max(100).default(3),
});
const typed = z.object({
  text: z
    .string()
    .max(MAX_TYPED_LENGTH)
    .regex(/^[^\0]*$/, 'must not hold a NUL character'),
});
const pressed = z.object({
  keys: z
    .string()
    .max(256)
    .regex(/^\w+(\+\w+)*$/, 'must be names of keys joined by "+", such as ctrl+l'),
});

/** Pixels from the screen's top left corner. */
export type Point = z.input<typeof point>;
export type MouseButton = keyof typeof BUTTONS;

interface Guest {
  readonly id: string;
  readonly file: { remove(input: { path: string }): Promise<unknown> };
  exec(program: Program, options: ExecOptions): Promise<CommandResult>;
  readFile(path: string, options?: ReadOptions): Promise<Buffer>;
}

const moveTo = (at?: Point) => (at ? ['mousemove', `${at.x}`, `${at.y}`] : []);

function typingOf(text: string): string[] {
  return [...text.matchAll(/(\p{ASCII}+)|(\p{Lu})|./gsu)].flatMap(([run, ascii, capital]) => {
    const delayMs = ascii ? KEY_DELAY_MS : BORROWED_KEY_DELAY_MS;
    const typing = ['type', '--delay', `${delayMs}`, '--args', '1', '--', run];
    // X takes a letter that is alone on its key for the small one.
    return capital ? ['keydown', 'shift', ...typing, 'keyup', 'shift'] : typing;
  });
}

/** Each action starts the desktop first if X is not running. */
export class Desktop {
  readonly #guest: Guest;

  constructor(guest: Guest) {
    this.#guest = guest;
  }

  /** Brings X and XFCE up, unless they are running. It goes on after an abort. */
  async start(options?: StreamOptions): Promise<void> {
    // With a key, an abort kills nothing. Else a caller with too little patience would never see it up.
    await this.#run(['desktop-start'], { ...options, idempotencyKey: randomUUID() });
  }

  /** The whole screen, with the pointer, as a PNG. */
  async screenshot(options?: StreamOptions): Promise<Buffer> {
    const path = `/tmp/screenshot-${randomUUID()}.png`;
    await this.#act(['scrot', '--pointer', path], options);
    try {
      const png = await this.#guest.readFile(path, options);
      if (png.subarray(0, PNG_SIGNATURE.length).equals(PNG_SIGNATURE)) return png;
      throw new OffshootError('corrupt', `the screenshot of ${this.#guest.id} is not a PNG`);
    } finally {
      // A file left in /tmp is no reason to lose the picture, or to hide another error.
      await this.#guest.file.remove({ path }).catch(() => undefined);
    }
  }

  async size(options?: StreamOptions): Promise<{ width: number; height: number }> {
    const [width, height] = await this.#ask('getdisplaygeometry', /^(\d+) (\d+)/, options);
    return { width, height };
  }

  /** Where the pointer is. */
  async position(options?: StreamOptions): Promise<Point> {
    const [x, y] = await this.#ask('getmouselocation', /^x:(\d+) y:(\d+)/, options);
    return { x, y };
  }

  async move(to: Point, options?: StreamOptions): Promise<void> {
    await this.#requireOnScreen([parseRequest(point, to)], options);
    await this.#act(['xdotool', ...moveTo(to)], options);
  }

  /** Clicks `count` times, `at` a point or where the pointer is. */
  async click(input: z.input<typeof clickOptions> = {}): Promise<void> {
    const { at, button, count, ...options } = parseRequest(clickOptions, input);
    if (at) await this.#requireOnScreen([at], options);
    await this.#act(
      ['xdotool', ...moveTo(at), 'click', '--repeat', `${count}`, BUTTONS[button]],
      options,
    );
  }

  async drag(input: z.input<typeof dragOptions>): Promise<void> {
    const { from, to, button, ...options } = parseRequest(dragOptions, input);
    await this.#requireOnScreen([from, to], options);
    // Toolkits begin a drag at the first motion, and find its target at a later one.
    const halfway = { x: (from.x + to.x) >> 1, y: (from.y + to.y) >> 1 };
    const way = [halfway, to].flatMap((at) => [...moveTo(at), 'sleep', '0.1']);
    const held = BUTTONS[button];
    await this.#act(
      ['xdotool', ...moveTo(from), 'mousedown', held, ...way, 'mouseup', held],
      options,
    );
  }

  async scroll(input: z.input<typeof scrollOptions>): Promise<void> {
    const { at, direction, amount, ...options } = parseRequest(scrollOptions, input);
    if (at) await this.#requireOnScreen([at], options);
    const turn = ['click', '--repeat', `${amount}`, '--delay', '20', WHEEL[direction]];
    await this.#act(['xdotool', ...moveTo(at), ...turn], options);
  }

  /** Types up to 5,000 characters, as they stand. */
  async type(text: string, options?: StreamOptions): Promise<void> {
    parseRequest(typed, { text });
    const typing = typingOf(text);
    if (typing.length > 0) await this.#act(['xdotool', ...typing], options);
  }

  /** Presses a key, or several together, such as `Enter` or `ctrl+shift+t`. The names are X's. */
  async press(keys: string, options?: StreamOptions): Promise<void> {
    parseRequest(pressed, { keys });
    const names = keys.split('+').map((key) => KEY_NAMES.get(key.toLowerCase()) ?? key);
    // The last "+" keeps a name such as "exec" from being taken for one of xdotool's commands.
    const { stderr } = await this.#act(['xdotool', 'key', `${names.join('+')}+`], options);
    const unknown = /No such key name '(\w+)'/.exec(stderr)?.[1];
    if (unknown) throw new OffshootError('invalid_request', `there is no key "${unknown}"`);
  }

  /** X would stop the pointer at the edge, and click whatever is there. */
  async #requireOnScreen(points: Point[], options?: StreamOptions): Promise<void> {
    const { width, height } = await this.size(options);
    const off = points.find(({ x, y }) => x >= width || y >= height);
    if (!off) return;
    throw new OffshootError(
      'invalid_request',
      `${off.x},${off.y} is off the screen, which is ${width} by ${height}`,
    );
  }

  async #ask(question: string, answer: RegExp, options?: StreamOptions): Promise<[number, number]> {
    const match = answer.exec((await this.#act(['xdotool', question], options)).stdout);
    if (match) return [Number(match[1]), Number(match[2])];
    throw new OffshootError('corrupt', `xdotool's answer to ${question} makes no sense`);
  }

  async #act(argv: string[], options?: StreamOptions): Promise<CommandResult> {
    try {
      return await this.#run(argv, options);
    } catch (error) {
      if (!(error instanceof CommandFailure && NO_DISPLAY.test(error.result.stderr))) throw error;
    }
    await this.start(options);
    return this.#run(argv, options);
  }

  async #run(argv: string[], options?: CallOptions): Promise<CommandResult> {
    try {
      return await this.#guest.exec(argv, {
        ...options,
        env: ENV,
        check: true,
      });
    } catch (cause) {
      if (!(cause instanceof CommandFailure && cause.result.exitCode === NO_SUCH_PROGRAM))
        throw cause;
      const message = `${this.#guest.id} has no ${argv[0]}: make the sandbox from the template "desktop"`;
      throw new OffshootError('unsupported', message, { cause });
    }
  }
}
