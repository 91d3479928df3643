export const diffApi = {};
