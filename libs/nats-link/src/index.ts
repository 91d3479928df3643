export { connectNats, NatsRefusal, type LinkOptions } from './connect';
