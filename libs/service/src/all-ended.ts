/** Like `Promise.all`, but a failure is thrown only once all the work has ended. */
export async function allEnded<T>(work: Promise<T>[]): Promise<T[]> {
  await Promise.allSettled(work);
  return Promise.all(work);
}
