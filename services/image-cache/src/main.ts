import { loadAssets } from '@offshoot/assets';
import { imageCacheCalls, OffshootError } from '@offshoot/contracts';
import { requireClusterToken, runService, secret, UnusableError } from '@offshoot/service';
import type { Request } from 'express';
import { z } from 'zod';
import { BLOB_ROUTE, Images } from './images';

/** What nearly every sandbox of `base` runs first. */
const BASE_WARM_UP = [
  ['bash', '-lc', 'ls / | cat; sh -c "sleep 0"'],
  ['python3', '-c', 'import json, os, random, re, subprocess'],
  // The kernel reports free pages two seconds after boot. Left undone, every clone would do it.
  ['sleep', '2.5'],
];

const schema = z.object({ OFFSHOOT_CLUSTER_TOKEN: secret });

await runService('image-cache', schema, ({ settings, bus, app, url }) => {
  const images = new Images(url);
  try {
    images.add({ dir: loadAssets().baseImage.dir, warmUp: BASE_WARM_UP });
  } catch (cause) {
    throw new UnusableError((cause as Error).message, { cause });
  }

  bus.serve(imageCacheCalls.resolve, ({ name }) => images.find(name));
  bus.serve(imageCacheCalls.names, () => images.names());

  const guard = requireClusterToken(settings.OFFSHOOT_CLUSTER_TOKEN);
  app.get(`${BLOB_ROUTE}/:digest`, guard, (request: Request<{ digest: string }>, response) => {
    const file = images.fileOf(request.params.digest);
    if (!file) throw new OffshootError('not_found', 'no image has this blob');
    // The cache is usually under a folder whose name starts with a dot.
    response.sendFile(file, { dotfiles: 'allow' });
  });
  return Promise.resolve({});
});
