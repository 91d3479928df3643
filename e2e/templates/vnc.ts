import { EventEmitter, on } from 'node:events';
import { Agent, WebSocket } from 'undici';

const NO_PASSWORD = 1;
const SHARED = 1;
/** Node does not resolve the subdomains of localhost. */
const dispatcher = new Agent({
  connect: {
    lookup: (_name, _options, found) => found(null, [{ address: '127.0.0.1', family: 4 }]),
  },
});

/** Opens a live view as noVNC does, and gives the size of the screen that it offers. */
export async function sizeOfView(url: string, headers: Record<string, string> = {}) {
  const socket = new WebSocket(`ws://${new URL(url).host}/websockify`, { headers, dispatcher });
  const events = new EventEmitter();
  socket.binaryType = 'arraybuffer';
  socket.onmessage = ({ data }) => events.emit('data', Buffer.from(data as ArrayBuffer));
  socket.onclose = () => events.emit('close');
  const messages = on(events, 'data', { close: ['close'] });
  const next = async () => {
    const { done, value } = (await messages.next()) as IteratorResult<[Buffer], undefined>;
    if (done) throw new Error('the live view hung up');
    return value[0];
  };
  try {
    // The server names its version, and the client agrees.
    socket.send(await next());
    const methods = (await next()).subarray(1);
    if (!methods.includes(NO_PASSWORD)) throw new Error('the live view wants a password');
    socket.send(Buffer.of(NO_PASSWORD));
    await next();
    socket.send(Buffer.of(SHARED));
    const screen = await next();
    return { width: screen.readUInt16BE(0), height: screen.readUInt16BE(2) };
  } finally {
    socket.close(1000);
  }
}
