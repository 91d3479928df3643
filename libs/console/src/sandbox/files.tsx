import type { FileEntry } from '@offshoot/contracts';
import { useState } from 'preact/hooks';
import { bytesOf, call, pagesOf, send } from '../shell/api';
import { useAction, useLoad } from '../shell/hooks';
import { count, moment, shown, size } from '../shell/text';
import { Awaited, Output, Problem } from '../widgets/notices';
import { Rows } from '../widgets/rows';
import type { TabProps } from './page';

const EVERY_MS = 5000;
const MOST_ENTRIES = 20_000;
const PREVIEW_BYTES = 128 * 1024;

const isFolder = ({ type, resolved }: FileEntry) => (resolved?.type ?? type) === 'directory';
const parentOf = (path: string) => path.replace(/\/[^/]*\/?$/, '') || '/';
const contentOf = (id: string, path: string) =>
  `../v1/file/content?${new URLSearchParams({ id, path })}`;

async function list(id: string, given: string, signal: AbortSignal) {
  const folder = await call('file.stat', { id, path: given, follow: true }, signal);
  const entries: FileEntry[] = [];
  for await (const page of pagesOf((after) =>
    call('file.list', { id, path: folder.path, after }, signal),
  )) {
    if (entries.push(...page.entries) >= MOST_ENTRIES) break;
  }
  entries.sort((a, b) => Number(isFolder(b)) - Number(isFolder(a)));
  return { folder, entries };
}

export function Files({ sandbox: { id, parked } }: TabProps) {
  const [[path, changes], setPlace] = useState(['', 0]);
  const [file, setFile] = useState<FileEntry>();
  // Looking again would keep an idle sandbox awake, and nothing changes in it.
  const everyMs = document.hasFocus() && !parked ? EVERY_MS : undefined;
  const loaded = useLoad((signal) => list(id, path, signal), [id, path, changes], everyMs);
  const { run, error, isBusy } = useAction();
  const here = loaded.value?.folder.path ?? path;
  const go = (to: string) => (setFile(undefined), setPlace([to, changes + 1]));
  const upload = (files: File[]) =>
    run(async () => {
      for (const body of files)
        await send(contentOf(id, `${here}/${body.name}`), { method: 'PUT', body });
      go(here);
    });
  const onSubmit = (event: Event & { currentTarget: HTMLFormElement }) => {
    event.preventDefault();
    go(new FormData(event.currentTarget).get('path') as string);
  };
  const { entries = [] } = loaded.value ?? {};
  return (
    <>
      <form class="bar" onSubmit={onSubmit}>
        <button type="button" onClick={() => go(parentOf(here))}>
          Up
        </button>
        <input name="path" aria-label="Folder" class="wide" key={here} defaultValue={here} />
        <Problem error={error ?? loaded.error} />
        {entries.length >= MOST_ENTRIES && (
          <span class="dim">The first {count(entries.length)}</span>
        )}
        <input
          type="file"
          multiple
          aria-label="Upload here"
          aria-busy={isBusy}
          onChange={({ currentTarget }) => upload([...(currentTarget.files ?? [])])}
        />
      </form>
      <div class="split">
        <Rows
          label="Files"
          class="files"
          headings={['Name', 'Size', 'Owner', 'Modified']}
          rows={entries}
          empty={loaded.value ? 'This folder is empty.' : ''}
          chosen={file?.path}
          keyOf={(it) => it.path}
          onOpen={(it) => (isFolder(it) ? go(it.path) : setFile(it))}
          cellsOf={(it) => [
            shown(it.name) +
              (isFolder(it) ? '/' : '') +
              (it.symlinkTarget === null ? '' : ` → ${shown(it.symlinkTarget)}`),
            it.type === 'file' ? size(it.sizeBytes) : '',
            shown(it.owner),
            Math.abs(it.modifiedMs) < 8e15 ? moment(it.modifiedMs) : '',
          ]}
        />
        {file && <Preview id={id} file={file} />}
      </div>
    </>
  );
}

function Preview({ id, file: { path, name } }: { id: string; file: FileEntry }) {
  const loaded = useLoad(
    (signal) => call('file.read', { id, path, maxBytes: PREVIEW_BYTES }, signal),
    [id, path],
  );
  const { run, error } = useAction();
  async function download() {
    const content = await (await send(contentOf(id, path), {})).blob();
    // With this type, a browser never shows a guest's file as a page of the console's.
    const href = URL.createObjectURL(content.slice(0, content.size, 'application/octet-stream'));
    Object.assign(document.createElement('a'), { href, download: name }).click();
    URL.revokeObjectURL(href);
  }
  return (
    <aside aria-label="File">
      <div class="bar">
        <h2 class="clipped">{shown(name)}</h2>
        <button class="end" onClick={() => run(download)}>
          Download
        </button>
      </div>
      <Problem error={error} />
      <Awaited loaded={loaded}>
        {({ data, eof, sizeBytes }) => {
          const bytes = bytesOf(data);
          if (bytes.includes(0)) return <p class="dim">A binary file of {size(sizeBytes)}.</p>;
          return (
            <>
              {!eof && (
                <p class="dim">
                  The first {size(bytes.length)} of {size(sizeBytes)}.
                </p>
              )}
              <Output label="Content" text={new TextDecoder().decode(bytes)} />
            </>
          );
        }}
      </Awaited>
    </aside>
  );
}
