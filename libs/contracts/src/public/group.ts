export const groupApi = {};
