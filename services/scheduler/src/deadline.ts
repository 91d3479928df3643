export const deadlineAfter = (timeoutMs: number | null, nowMs = Date.now()) =>
  timeoutMs === null ? null : new Date(nowMs + timeoutMs).toISOString();
