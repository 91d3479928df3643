export const builderCalls = {};
