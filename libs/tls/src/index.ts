export { covers, readIdentity, type Identity } from './identity';
export { isTlsRefusal } from './refusal';
