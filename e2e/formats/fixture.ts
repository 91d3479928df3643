import { join } from 'node:path';
import { checkoutRoot } from '@offshoot/assets';
import type { OperationName } from '@offshoot/sdk';

export const FIXTURES = join(checkoutRoot(), 'e2e/formats/fixtures');

/** What a release said of the home that it left in the archive of the same name. */
export interface Recorded {
  version: 1;
  answers: [name: OperationName, request: object, result: unknown][];
  /** Paused with its disk alone, so its snapshot is whole in the archive. */
  sandboxId: string;
  artifactId: string;
  /** A key of the project `lab`. */
  apiKey: string;
}

/** What each of these files holds is its own path. */
export const FILES = { image: '/from-image', own: '/written', volume: '/data/kept' };
