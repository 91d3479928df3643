export { passRequest, passUpgrade, type Exchange } from './exchange';
export { endToEnd, type Header, type Message } from './headers';
export { serveRelay, type Relay } from './serve';
export { declineUpgrade } from './decline-upgrade';
