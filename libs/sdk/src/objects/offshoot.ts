import { OffshootError, type Job } from '@offshoot/contracts';
import { connect } from '../connect';
import { QUIET_WAIT_MS } from '../transport';
import type {
  Client,
  ConnectOptions,
  JobEvent,
  JobPosition,
  StreamOptions,
  UploadOptions,
} from '../types';
import { uploadSourceOf } from '../uploads';
import { groupHandle, type GroupHandle } from './group';
import {
  invoke,
  methodsOf,
  refuseUnknown,
  RESOURCES,
  type Input,
  type Methods,
  type Resource,
} from './methods';
import { Orphans } from './orphans';
import { sandboxHandle, type SandboxHandle } from './sandbox';

interface Additions {
  sandbox: {
    /** Starts a sandbox. If the call is aborted, a sandbox that it still makes is deleted. */
    create(input: Input<'sandbox.create'>): Promise<SandboxHandle>;
    /** A handle on a sandbox that exists, in any state. It asks the platform nothing. */
    attach(id: string): SandboxHandle;
  };
  group: {
    /** Starts all of a group, or none. If the call is aborted, a group that it still makes is deleted. */
    create(input: Input<'group.create'>): Promise<GroupHandle>;
    /** A handle on a group that exists. */
    attach(id: string): Promise<GroupHandle>;
  };
  job: {
    /** Its log, progress and reports. To stop following does not cancel it. */
    follow(input: JobPosition & StreamOptions & { wait?: boolean }): AsyncGenerator<JobEvent, void>;
    /** Waits for its end, and throws its error unless it has succeeded. */
    wait(input: { id: string } & StreamOptions): Promise<Job>;
  };
  upload: {
    /** Sends bytes, or the local file at a path, for a pull or a build. It returns their digest. */
    send(content: Uint8Array | string, options?: UploadOptions): Promise<string>;
  };
}

type Resources = {
  readonly [Of in Resource]: Of extends keyof Additions
    ? Additions[Of] & Omit<Methods<Of>, keyof Additions[Of]>
    : Methods<Of>;
};

/** The platform. Each operation `resource.verb` of the API is the method of that name. */
export interface Offshoot extends Resources, AsyncDisposable {
  /** The layer beneath. */
  readonly client: Client;
  readonly events: Client['events'];
  /** Drops the connections. Sandboxes go on. */
  close(): Promise<void>;
}

async function waitForJob(client: Client, input: { id: string } & StreamOptions): Promise<Job> {
  for (;;) {
    const job = await invoke(client, 'job.get', input, { waitMs: QUIET_WAIT_MS });
    if (job.state === 'succeeded') return job;
    if (job.state === 'running') continue;
    throw job.error
      ? OffshootError.fromBody(job.error)
      : new OffshootError('cancelled', `job ${job.id} was ${job.state}`);
  }
}

function from(client: Client): Offshoot {
  const orphans = new Orphans();
  const additions: Additions = {
    sandbox: {
      create: (input) =>
        orphans.guard(
          input,
          async (each) =>
            sandboxHandle(client, orphans, await invoke(client, 'sandbox.create', each)),
          (sandbox) => sandbox.delete(),
        ),
      attach: (id) => sandboxHandle(client, orphans, id),
    },
    group: {
      create: (input) =>
        orphans.guard(
          input,
          async (each) => groupHandle(client, orphans, await invoke(client, 'group.create', each)),
          (group) => group.delete(),
        ),
      attach: async (id) => groupHandle(client, orphans, await client.call('group.get', { id })),
    },
    job: {
      follow({ id, offset, reportOffset, wait, signal, traceparent, ...rest }) {
        refuseUnknown(rest);
        return client.followJob({ id, offset, reportOffset, wait }, { signal, traceparent });
      },
      wait: (input) => waitForJob(client, input),
    },
    upload: {
      async send(content, options) {
        const source = await uploadSourceOf(content);
        await client.uploadMissing([source], options);
        return source.digest;
      },
    },
  };
  const resources = RESOURCES.map((resource) => [
    resource,
    { ...methodsOf(client, resource), ...additions[resource as keyof Additions] },
  ]);
  const close = () => orphans.settled().then(() => client.close());
  return {
    ...(Object.fromEntries(resources) as Resources),
    client,
    events: (of, options) => client.events(of, options),
    close,
    [Symbol.asyncDispose]: close,
  };
}

export const Offshoot = {
  connect: async (options?: ConnectOptions): Promise<Offshoot> => from(await connect(options)),
  /** The same, on a client that you have. Closing either closes the client. */
  from,
};
