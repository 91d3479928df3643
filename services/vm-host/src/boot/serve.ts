import { vmHostCalls, type Shape } from '@offshoot/contracts';
import { requireClusterToken } from '@offshoot/service';
import { serveBuilds } from '../build';
import { explaining } from '../failures';
import type { Context, OpenHost } from '../open-host';
import { BootSnapshots } from './boot-snapshots';
import { Errands } from './errands';

const SHARE_GRACE_MS = 20_000;

export interface ImageWork {
  bootSnapshots: BootSnapshots;
  /** Ends every guest that is no sandbox. With `patiently`, snapshots are first shared. */
  close(patiently: boolean): Promise<void>;
}

/** Serves what image-cache asks of a node: first boots and builds. */
export function serveImageWork(
  { settings, bus, app, log }: Context,
  { host, assets, cache, publisher }: OpenHost,
  admit: <T>(shape: Shape, start: () => Promise<T>) => Promise<T>,
): ImageWork {
  const { nodeId } = host;
  const { OFFSHOOT_CLUSTER_TOKEN: clusterToken, OFFSHOOT_NODE_DIR: nodeDir } = settings;
  const errands = new Errands(host);
  const trials = new Errands(host);
  const parts = { host, bus, assets, cache, publisher, errands, trials, log };
  const bootSnapshots = new BootSnapshots(parts);
  const explained = <T>(step: string, work: Promise<T>) => work.catch(explaining(step, nodeDir));

  bus.serve(
    vmHostCalls.prepare,
    (bootable) =>
      explained(
        'the boot',
        admit(bootable.shape, () => bootSnapshots.prepare(bootable)),
      ),
    nodeId,
  );
  const builds = serveBuilds({
    bus,
    app,
    clusterToken,
    log,
    nodeId,
    boot: (bootable) =>
      explained(
        'the boot',
        admit(bootable.shape, () => errands.boot(bootable)),
      ),
    publish: (layer) => explained('storing a layer', publisher.layer(layer)),
  });
  app.get('/v1/cache', requireClusterToken(clusterToken), (_request, response) => {
    response.json(cache.stats());
  });

  return {
    bootSnapshots,
    async close(patiently) {
      bootSnapshots.stop();
      await Promise.all([builds.close(), errands.close()]);
      if (patiently) await bootSnapshots.drain(SHARE_GRACE_MS * host.timeoutScale);
      await trials.close();
    },
  };
}
