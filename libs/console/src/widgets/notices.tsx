import type { ComponentChildren } from 'preact';
import type { Loaded } from '../shell/hooks';
import { shown } from '../shell/text';

export const State = ({ name }: { name: string }) => <span class={`state ${name}`}>{name}</span>;

export const Problem = ({ error }: { error: string | undefined }) =>
  error === undefined ? null : (
    <p role="alert" class="problem">
      {shown(error)}
    </p>
  );

/** Shows a value once it is there, under whatever went wrong last. */
export function Awaited<T>(props: {
  loaded: Loaded<T>;
  waiting?: string;
  children: (value: NonNullable<T>) => ComponentChildren;
}) {
  const { value, error } = props.loaded;
  return (
    <>
      <Problem error={error} />
      {value !== undefined && value !== null && props.children(value)}
      {(value ?? error) === undefined && <p class="dim">{props.waiting ?? 'Loading…'}</p>}
    </>
  );
}

/** Names and values. One that is null is left out. */
export const Facts = ({ of }: { of: Record<string, ComponentChildren> }) => (
  <dl>
    {Object.entries(of).flatMap(([name, value]) =>
      value === null ? [] : [<dt>{name}</dt>, <dd>{value}</dd>],
    )}
  </dl>
);

/** Long text, which the keyboard can scroll. */
export const Output = ({ label, text }: { label: string; text: string }) => (
  <pre role="region" aria-label={label} tabIndex={0}>
    {shown(text)}
  </pre>
);
