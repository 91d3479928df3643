import type { Job, Template } from '@offshoot/contracts';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import { allPages, call } from '../shell/api';
import { useLoad, useTask } from '../shell/hooks';
import { goTo } from '../shell/route';
import { count, moment, shown, size } from '../shell/text';
import { Facts, Output, Problem, State } from '../widgets/notices';
import { Rows } from '../widgets/rows';

const EVERY_MS = 3000;
const WAIT_MS = 30_000;
const LOG_CHARACTERS = 500_000;
/** Colours and cursor moves, which a build's programs print. */
// eslint-disable-next-line no-control-regex
const STYLING = /\u001b\[[\d;?]*[A-Za-z]/g;

export function Templates({ jobId }: { jobId: string | undefined }) {
  const templates = useLoad(
    async (signal) =>
      (await allPages((after) => call('template.list', { after }, signal))).flatMap(
        (it) => it.templates,
      ),
    [],
    EVERY_MS,
  );
  const jobs = useLoad(
    async (signal) => {
      const pages = await allPages((after) => call('job.list', { after }, signal));
      return pages.flatMap((it) => it.jobs).sort((a, b) => b.createdAt.localeCompare(a.createdAt));
    },
    [],
    EVERY_MS,
  );
  const [chosen, choose] = useState<Template>();
  const open = (template: Template) => {
    const job = jobs.value?.find((it) => it.template?.id === template.id);
    choose(template);
    goTo('templates', ...(job ? [job.id] : []));
  };
  return (
    <div class="split">
      <div class="stack">
        <div class="bar">
          <h1>Templates</h1>
          <span class="dim">{count(templates.value?.length ?? 0)}</span>
          <Problem error={templates.error} />
        </div>
        <Rows
          label="Templates"
          class="templates"
          headings={['Name', 'Kind', 'Size', 'Created']}
          rows={templates.value ?? []}
          chosen={chosen?.name}
          keyOf={({ name }) => name}
          onOpen={open}
          cellsOf={(it) => [
            shown(it.name),
            it.kind,
            it.assembled === false ? 'not assembled' : size(it.sizeBytes),
            it.createdAt ? moment(it.createdAt) : 'built in',
          ]}
        />
        <div class="bar">
          <h2>Builds, pulls and prepares</h2>
          <Problem error={jobs.error} />
        </div>
        <Rows
          label="Jobs"
          class="jobs"
          headings={['Job', 'State', 'Started']}
          rows={jobs.value ?? []}
          empty={jobs.value && 'None lately.'}
          chosen={jobId}
          keyOf={({ id }) => id}
          onOpen={({ id }) => (choose(undefined), goTo('templates', id))}
          cellsOf={(it) => [
            shown(`${it.kind} ${it.description}`),
            <State name={it.state} />,
            moment(it.createdAt),
          ]}
        />
      </div>
      {(chosen ?? jobId) && (
        <aside aria-label="Details">
          {chosen && <h2 class="clipped">{shown(chosen.name)}</h2>}
          {chosen && (
            <Facts
              of={{
                Id: <code>{chosen.id}</code>,
                Source: chosen.source && shown(chosen.source),
                Sandbox: chosen.sandboxId,
                Ports: shown(chosen.ports.join(' ')) || null,
              }}
            />
          )}
          {jobId && <Log key={jobId} id={jobId} />}
        </aside>
      )}
    </div>
  );
}

function Log({ id }: { id: string }) {
  const [{ job, text }, show] = useState<{ job?: Job; text: string }>({ text: '' });
  const error = useTask(async (signal) => {
    for (let [offset, reportOffset, text] = [0, 0, '']; ;) {
      const page = await call('job.read', { id, offset, reportOffset, waitMs: WAIT_MS }, signal);
      if (page.dropped) text += '[Some of the log is no longer kept.]\n';
      for (const entry of page.log) {
        const lineEnd = text === '' || text.endsWith('\n') ? '' : '\n';
        text += entry.source === 'platform' ? `${lineEnd}${entry.text}\n` : entry.text;
      }
      text = text.slice(-LOG_CHARACTERS);
      show({ job: page.job, text });
      if (page.eof) return;
      [offset, reportOffset] = [page.next, page.nextReport];
    }
  }, []);
  const end = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    if (job?.state === 'running') end.current?.scrollIntoView({ block: 'nearest' });
  }, [text]);
  return (
    <>
      <div class="bar">
        <h2>Log</h2>
        {job && <State name={job.state} />}
      </div>
      <Problem error={error ?? job?.error?.message.replace(STYLING, '')} />
      <Output label="Log" text={text.replace(STYLING, '')} />
      <div ref={end} />
    </>
  );
}
