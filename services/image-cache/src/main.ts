import { openObjectStore } from '@offshoot/object-store';
import { runService } from '@offshoot/service';
import { startImageCache } from './service';
import { imageCacheSettings } from './settings';

await runService('image-cache', imageCacheSettings, (context) =>
  startImageCache(context, openObjectStore(context.settings)),
);
