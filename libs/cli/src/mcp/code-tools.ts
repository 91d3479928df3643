import type { CallToolResult } from '@modelcontextprotocol/sdk/types.js';
import { stripVTControlCharacters } from 'node:util';
import type { CodeEvent, CodeResult } from '@offshoot/sdk';
import * as z from 'zod';
import { Excerpt, image, MAX_IMAGE_BYTES, sections, text } from './content';
import { DEFAULT_TIMEOUT_MS, sandboxTool, timeLimit } from './tool';

const MAX_IMAGES = 8;

const wordsOf = ({ markdown, text, latex, html, json }: CodeResult) =>
  markdown ??
  text ??
  latex ??
  html ??
  (json === undefined ? '[a result with no text]' : JSON.stringify(json));

/** What one run of code has put out, within a reply's limits. */
export class Transcript {
  private readonly texts = {
    stdout: new Excerpt(),
    stderr: new Excerpt(),
    result: new Excerpt(),
    error: new Excerpt(),
  };
  private readonly images: CallToolResult['content'] = [];
  private roomBytes = MAX_IMAGE_BYTES;
  private imagesLeftOut = 0;
  private isError = false;

  add(event: CodeEvent): void {
    if (event.type === 'result') return this.show(event.result);
    if (event.type !== 'error') return void this.texts[event.type].add(event.text);
    const { name, value, traceback } = event.error;
    this.fail(`${name}: ${value}\n${stripVTControlCharacters(traceback)}`);
  }

  fail(why: string): void {
    this.isError = true;
    this.texts.error.add(why);
  }

  get reply(): CallToolResult {
    const content = [...sections(this.texts), ...this.images];
    if (this.imagesLeftOut > 0)
      content.push(text(`[${this.imagesLeftOut} more images are left out]`));
    if (content.length === 0) content.push(text('It ran, with no output.'));
    return { isError: this.isError, content };
  }

  private show(result: CodeResult): void {
    const picture = result.png ?? result.jpeg;
    if (!picture) return void this.texts.result.add(`${wordsOf(result)}\n`);
    if (this.images.length === MAX_IMAGES) return void this.imagesLeftOut++;
    const shown = image(picture, this.roomBytes);
    if (shown.type === 'image') this.roomBytes -= picture.length;
    this.images.push(shown);
  }
}

export const codeTools = {
  run_code: sandboxTool({
    description:
      'Run code as a notebook cell, in a sandbox of the template "interpreter", which has pandas, NumPy, SciPy and Matplotlib. ' +
      'Variables are kept from call to call. Returns what it prints, the value of its last expression, and its charts as images.',
    effect: 'changes',
    input: {
      code: z.string(),
      language: z.string().optional().describe('"python", which is the default, or "bash"'),
      timeoutMs: timeLimit
        .default(DEFAULT_TIMEOUT_MS)
        .describe('It is interrupted after this long'),
    },
    async run(sandbox, { code, language, timeoutMs }, cancelled) {
      const transcript = new Transcript();
      const late = AbortSignal.timeout(timeoutMs);
      try {
        const signal = AbortSignal.any([cancelled, late]);
        for await (const event of sandbox.streamCode(code, { language, signal }))
          transcript.add(event);
      } catch (error) {
        if (!late.aborted) throw error;
        transcript.fail(`It was interrupted after ${timeoutMs} ms. Give a longer timeoutMs.`);
      }
      return transcript.reply;
    },
  }),
};
