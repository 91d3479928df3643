import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import Slugger from 'github-slugger';
import { marked, type MarkedToken } from 'marked';

export interface Page {
  /** From the checkout's root. */
  path: string;
  anchors: string[];
  links: string[];
  /** A block whose fence has the word `tested` after its language is run as it stands. */
  examples: { language: string; isTested: boolean; text: string }[];
}

function read(path: string): Page {
  const page: Page = { path, anchors: [], links: [], examples: [] };
  const slugger = new Slugger();
  const tokens = marked.lexer(readFileSync(join(checkoutRoot(), path), 'utf8'));
  void marked.walkTokens(tokens, (each) => {
    const token = each as MarkedToken;
    if (token.type === 'heading') page.anchors.push(slugger.slug(token.text));
    if (token.type === 'link' || token.type === 'image') page.links.push(token.href);
    if (token.type !== 'code') return;
    const [language = '', mark] = token.lang?.split(' ') ?? [];
    page.examples.push({ language, isTested: mark === 'tested', text: token.text });
  });
  return page;
}

const inDocs = readdirSync(join(checkoutRoot(), 'docs'), { recursive: true, encoding: 'utf8' });
export const PAGES = ['README.md', ...inDocs.map((name) => join('docs', name))]
  .filter((path) => path.endsWith('.md'))
  .map(read);
