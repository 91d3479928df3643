/** Whether a write of ours, or of blockd's, found no room. */
export const isDiskFull = (error: unknown): boolean =>
  ['ENOSPC', 'EDQUOT', 'no_space'].includes((error as { code?: string } | undefined)?.code ?? '');
