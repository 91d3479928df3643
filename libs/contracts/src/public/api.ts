import type { z } from 'zod';
import { accessApi } from './access';
import { artifactApi } from './artifact';
import { buildApi } from './build';
import { commandApi } from './command';
import { diffApi } from './diff';
import { fileApi } from './file';
import { gradeApi } from './grade';
import { groupApi } from './group';
import { historyApi } from './history';
import { jobApi } from './job';
import { operateApi } from './operate';
import type { Owner } from './operation';
import { portApi } from './port';
import { sandboxApi } from './sandbox';
import { secretApi } from './secret';
import { storeApi } from './store';
import { templateApi } from './template';
import { traceApi } from './trace';
import { uploadApi } from './upload';
import { usageApi } from './usage';
import { volumeApi } from './volume';

/** Every public operation, by `<resource>.<verb>`. Both doors and the SDK are made from this. */
export const api = {
  ...sandboxApi,
  ...commandApi,
  ...fileApi,
  ...historyApi,
  ...diffApi,
  ...gradeApi,
  ...groupApi,
  ...storeApi,
  ...templateApi,
  ...buildApi,
  ...jobApi,
  ...uploadApi,
  ...operateApi,
  ...traceApi,
  ...accessApi,
  ...usageApi,
  ...portApi,
  ...secretApi,
  ...volumeApi,
  ...artifactApi,
};

type Api = typeof api;
export type OperationName = keyof Api;
export type OwnedBy<Own extends Owner> = {
  [Name in OperationName]: Api[Name]['owner'] extends Own ? Name : never;
}[OperationName];

/** A request as a caller writes it, and as a service sees it with its defaults filled in. */
export type RequestOf<Name extends OperationName> = z.input<Api[Name]['request']>;
export type ParsedRequestOf<Name extends OperationName> = z.output<Api[Name]['request']>;
export type ResultOf<Name extends OperationName> = z.output<Api[Name]['result']>;

export const SUBJECT_PREFIX = 'offshoot.v1.';

export const isOperation = (name: string): name is OperationName => Object.hasOwn(api, name);
export const subjectOf = (name: OperationName) => `${SUBJECT_PREFIX}${name}`;
/** Each is a POST, with the same JSON as on NATS. */
export const routeOf = (name: OperationName) => `/v1/${name.replace('.', '/')}`;
