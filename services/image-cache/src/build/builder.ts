import type { Bus } from '@offshoot/bus';
import { OffshootError, type Image, type ParsedRequestOf } from '@offshoot/contracts';
import type { ObjectStore } from '@offshoot/object-store';
import type { Logger } from '@offshoot/telemetry';
import type { Converter } from '../convert';
import type { Importer } from '../import';
import type { Progress } from '../progress';
import type { Uploads } from '../uploads';

export interface BuilderParts {
  bus: Bus;
  importer: Importer;
  converter: Converter;
  uploads: Uploads;
  store: ObjectStore;
  /** For scratch files. It is the builder's alone. */
  dir: string;
  clusterToken: string;
  log: Logger;
}

export class Builder {
  constructor(readonly parts: BuilderParts) {}

  check(request: ParsedRequestOf<'template.build'>): void {
    throw new OffshootError('unsupported', `cannot build ${request.name}`);
  }

  build(
    project: string,
    request: ParsedRequestOf<'template.build'>,
    progress: Progress,
  ): Promise<Image> {
    progress.log(project);
    return Promise.reject(new OffshootError('unsupported', `cannot build ${request.name}`));
  }
}
