import { isDeepStrictEqual } from 'node:util';
import type { JsonSchema } from './schemas';
import type { Surface } from './surface';

type Way = 'inputs' | 'outputs';
type Loose = JsonSchema | boolean | undefined | Loose[];

const LOWER = ['minimum', 'minLength', 'minItems'] as const;
const UPPER = ['maximum', 'maxLength', 'maxItems'] as const;
const EXACT = ['pattern', 'format', 'multipleOf', 'contentEncoding'] as const;
/** Clients are told to expect new error codes. */
const OPEN_LISTS = /\.code$/;

const schemaOf = (it: Loose): JsonSchema =>
  typeof it === 'object' && !Array.isArray(it) ? it : {};
const choicesOf = (it: JsonSchema): JsonSchema[] | undefined =>
  Array.isArray(it.type) ? it.type.map((type) => ({ ...it, type })) : (it.anyOf ?? it.oneOf);
const valuesOf = (it: JsonSchema) => it.enum ?? (it.const === undefined ? undefined : [it.const]);

/** Why a value that `from` allows may not be one that `to` allows. Callers send inputs, and receive outputs. */
function misfits(from: JsonSchema, to: JsonSchema, way: Way, at: string): string[] {
  // What a reference leads to is compared under its own name.
  if (from.$ref !== undefined && from.$ref === to.$ref) return [];
  const [froms, tos] = [choicesOf(from), choicesOf(to)];
  if (froms) return froms.flatMap((choice) => misfits(choice, to, way, at));
  if (tos) {
    const tries = tos.map((choice) => misfits(from, choice, way, at));
    return tries.sort((a, b) => a.length - b.length)[0] ?? [];
  }
  const isNarrower = from.type === to.type || (from.type === 'integer' && to.type === 'number');
  if (from.$ref !== to.$ref || (to.type !== undefined && !isNarrower))
    return [`${at} has another type`];

  const found: string[] = [];
  const [given, taken] = [valuesOf(from), valuesOf(to)];
  if (taken && !(way === 'outputs' && OPEN_LISTS.test(at))) {
    const others = given?.filter((value) => !taken.includes(value)) ?? ['other values'];
    if (others.length > 0)
      found.push(
        `${at} ${way === 'inputs' ? 'no longer takes' : 'may now be'} ${others.join(', ')}`,
      );
  }
  if (way === 'inputs') {
    const tighter = [
      ...LOWER.filter((bound) => (to[bound] ?? -Infinity) > (from[bound] ?? -Infinity)),
      ...UPPER.filter((bound) => (to[bound] ?? Infinity) < (from[bound] ?? Infinity)),
      ...EXACT.filter((rule) => to[rule] !== undefined && to[rule] !== from[rule]),
    ];
    found.push(...tighter.map((rule) => `${at} has a stricter ${rule}`));
    if ('default' in from && !isDeepStrictEqual(from.default, to.default))
      found.push(`${at} has another default`);
  }
  for (const name of to.required ?? []) {
    if (from.required?.includes(name)) continue;
    found.push(`${at}.${name} ${way === 'inputs' ? 'is now required' : 'may now be missing'}`);
  }
  const [older, newer] = way === 'inputs' ? [from, to] : [to, from];
  for (const name of Object.keys(older.properties ?? {})) {
    if (!newer.properties?.[name]) found.push(`${at}.${name} is gone`);
    else
      found.push(
        ...misfits(
          schemaOf(from.properties?.[name]),
          schemaOf(to.properties?.[name]),
          way,
          `${at}.${name}`,
        ),
      );
  }
  for (const part of ['items', 'additionalProperties', 'propertyNames'] as const) {
    if (typeof to[part] !== 'object') continue;
    found.push(...misfits(schemaOf(from[part]), schemaOf(to[part]), way, `${at}[]`));
  }
  return found;
}

/** Each way in which a program that was written against `released` could fail against `current`. */
export function breaksOf(released: Surface, current: Surface): string[] {
  const changed = (['inputs', 'outputs'] as const).flatMap((way) =>
    Object.entries(released[way]).flatMap(([id, old]) => {
      const now = current[way][id];
      if (!now) return [`${id} is gone`];
      return way === 'inputs' ? misfits(old, now, way, id) : misfits(now, old, way, id);
    }),
  );
  const gone = released.names.filter((name) => !current.names.includes(name));
  return [...new Set([...gone.map((name) => `${name} is gone`), ...changed])];
}
