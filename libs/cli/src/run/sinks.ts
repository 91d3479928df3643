export type StreamName = 'stdout' | 'stderr';

/** Takes a command's output. The next bytes are fetched only when the promise has settled. */
export type Sink = (stream: StreamName, data: Buffer) => Promise<void> | void;

export const ownStreams: Sink = (stream, data) =>
  new Promise((resolve, reject) => {
    process[stream].write(data, (error) => (error ? reject(error) : resolve()));
  });
