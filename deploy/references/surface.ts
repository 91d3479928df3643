import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import { commandSurface } from '@offshoot/cli';
import * as sdk from '@offshoot/sdk';
import { asyncApi } from './asyncapi';
import { openApi } from './openapi';
import type { JsonSchema } from './schemas';

/** All that a user's program can depend on, as far as it can be listed. */
export interface Surface {
  /** Routes, subjects, commands, flags, the SDK's exports and settings. */
  names: string[];
  /** What callers send, and what they get. */
  inputs: Record<string, JsonSchema>;
  outputs: Record<string, JsonSchema>;
}

interface Route {
  parameters?: { name?: string; in?: string; required?: boolean; schema?: JsonSchema }[];
}

export const BASELINE = join(checkoutRoot(), 'deploy/references/baseline.json');

function queryOf({ parameters = [] }: Route): JsonSchema {
  const fields = parameters.filter((it) => it.in === 'query').map((it) => ({ name: '', ...it }));
  return {
    type: 'object',
    properties: Object.fromEntries(fields.map(({ name, schema = {} }) => [name, schema])),
    required: fields.filter(({ required }) => required).map(({ name }) => name),
  };
}

/** Those that the programs name. */
function settings(): string[] {
  return ['libs', 'services'].flatMap((folder) =>
    readdirSync(join(checkoutRoot(), folder), { recursive: true, encoding: 'utf8' })
      .filter((path) => /(?<!\.test)\.ts$/.test(path) && !/(^|\/)test/.test(path))
      .flatMap(
        (path) =>
          readFileSync(join(checkoutRoot(), folder, path), 'utf8').match(
            /\bOFFSHOOT_[A-Z0-9_]*[A-Z0-9]\b/g,
          ) ?? [],
      ),
  );
}

export function currentSurface(): Surface {
  const [open, async] = [openApi(), asyncApi()];
  const routes = Object.entries(open.paths as Record<string, Record<string, Route>>).flatMap(
    ([path, methods]) =>
      Object.entries(methods).map(([method, route]) => ({
        name: `${method.toUpperCase()} ${path}`,
        route,
      })),
  );
  const schemas = Object.entries(open.components.schemas);
  const isInput = ([id]: [string, unknown]) => id.endsWith('Request');
  const names = [
    ...routes.map(({ name }) => `route ${name}`),
    ...Object.values(async.channels as Record<string, { address?: string | null }>).flatMap(
      ({ address }) => (address ? `subject ${address}` : []),
    ),
    ...commandSurface().map((words) => `cli ${words}`),
    ...Object.keys(sdk).map((name) => `sdk ${name}`),
    ...settings().map((name) => `setting ${name}`),
  ];
  const queries = routes
    .filter(({ name }) => !name.startsWith('POST'))
    .map(({ name, route }) => [name, queryOf(route)] as const);
  return {
    names: [...new Set(names)].sort(),
    inputs: Object.fromEntries([...schemas.filter(isInput), ...queries]),
    outputs: Object.fromEntries(schemas.filter((entry) => !isInput(entry))),
  };
}

/** One entry a line, so that a change shows in a diff. */
export function textOf({ names, inputs, outputs }: Surface): string {
  const lines = (items: string[]) => items.join(',\n');
  const entries = (of: object) =>
    lines(Object.entries(of).map((entry) => entry.map((it) => JSON.stringify(it)).join(':')));
  return `{"names":[\n${lines(names.map((it) => JSON.stringify(it)))}\n],"inputs":{\n${entries(inputs)}\n},"outputs":{\n${entries(outputs)}\n}}\n`;
}

export const readBaseline = () => JSON.parse(readFileSync(BASELINE, 'utf8')) as Surface;
