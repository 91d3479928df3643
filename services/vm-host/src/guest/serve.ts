import { vmHostCalls } from '@offshoot/contracts';
import { explaining } from '../failures';
import type { Context, OpenHost } from '../open-host';
import { Roster } from '../roster';
import { guestAccess } from './access';
import { exportPath } from './export-path';
import { serveGrading } from './grading';
import { guestHandlers } from './handlers';
import { serveStreams } from './stream-routes';

/** Serves all that the gateway asks of this node's guests. */
export function serveGuests(
  { settings, bus, app, server, log }: Context,
  { nodeLease, publisher }: OpenHost,
  roster: Roster,
): void {
  const {
    OFFSHOOT_NODE_ID: nodeId,
    OFFSHOOT_NODE_DIR: nodeDir,
    OFFSHOOT_CLUSTER_TOKEN: clusterToken,
  } = settings;
  const access = guestAccess(roster, nodeLease);
  bus.serveOperations('vm-host', guestHandlers(access), nodeId);
  bus.serve(
    vmHostCalls.exportPath,
    ({ project, id, ...asked }) =>
      access(project, id, (guest) =>
        exportPath(guest, asked, (write) => publisher.file(write)),
      ).catch(explaining('the export', nodeDir)),
    nodeId,
  );
  serveGrading(bus, access, nodeId);
  serveStreams({ app, server, access, clusterToken, log });
}
