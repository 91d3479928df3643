import * as z from 'zod';
import { image, said } from './content';
import { sandboxTool } from './tool';

const IN_DESKTOP = 'in a sandbox of the template "desktop"';
const DONE = said('Done. Take a screenshot to see the effect.');

const point = z
  .strictObject({ x: z.int().min(0), y: z.int().min(0) })
  .describe('Pixels from the top left of the screenshot');
const button = z.enum(['left', 'middle', 'right']).default('left');

export const desktopTools = {
  screenshot: sandboxTool({
    description: `See the screen ${IN_DESKTOP}. The first use starts the desktop.`,
    effect: 'reads',
    input: {},
    run: async ({ desktop }, _, signal) => ({
      content: [image(await desktop.screenshot({ signal }))],
    }),
  }),
  click: sandboxTool({
    description: `Click the mouse ${IN_DESKTOP}.`,
    effect: 'changes',
    input: {
      at: point,
      button,
      count: z.int().min(1).max(3).default(1).describe('2 is a double click'),
    },
    run: ({ desktop }, input, signal) => desktop.click({ ...input, signal }).then(() => DONE),
  }),
  move_mouse: sandboxTool({
    description: `Move the pointer ${IN_DESKTOP}.`,
    effect: 'adds',
    input: { to: point },
    run: ({ desktop }, { to }, signal) => desktop.move(to, { signal }).then(() => DONE),
  }),
  drag: sandboxTool({
    description: `Drag with the mouse ${IN_DESKTOP}.`,
    effect: 'changes',
    input: { from: point, to: point, button },
    run: ({ desktop }, input, signal) => desktop.drag({ ...input, signal }).then(() => DONE),
  }),
  scroll: sandboxTool({
    description: `Turn the mouse's wheel ${IN_DESKTOP}.`,
    effect: 'adds',
    input: {
      at: point.optional(),
      direction: z.enum(['up', 'down', 'left', 'right']),
      amount: z.int().min(1).max(100).default(3).describe('Notches'),
    },
    run: ({ desktop }, input, signal) => desktop.scroll({ ...input, signal }).then(() => DONE),
  }),
  type_text: sandboxTool({
    description: `Type text into the focused window ${IN_DESKTOP}.`,
    effect: 'changes',
    input: { text: z.string() },
    run: ({ desktop }, { text }, signal) => desktop.type(text, { signal }).then(() => DONE),
  }),
  press_keys: sandboxTool({
    description: `Press a key, or several together, ${IN_DESKTOP}.`,
    effect: 'changes',
    input: {
      keys: z
        .string()
        .describe(
          'Such as "Enter", "F5" or "ctrl+shift+t". Punctuation goes by its X name, such as "minus".',
        ),
    },
    run: ({ desktop }, { keys }, signal) => desktop.press(keys, { signal }).then(() => DONE),
  }),
};
