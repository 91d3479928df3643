export const gradeApi = {};
