import {
  api,
  EVENT_SUBJECT_PREFIX,
  lifecycleEvent,
  subjectOf,
  type OperationName,
} from '@offshoot/contracts';
import { components, HEADERS, idOf, INFO, OPERATIONS, ref, replyId, requestId } from './schemas';

const channel = (id: string) => ({ $ref: `#/channels/${id}` });
const message = (id: string, name: string) => ({ $ref: `#/channels/${id}/messages/${name}` });

function headers(...names: (keyof typeof HEADERS)[]) {
  const optional = names.map((name) => {
    const { schema, description } = HEADERS[name];
    return [name, { ...schema, description }] as const;
  });
  const Authorization = { type: 'string', description: '"Bearer", a space, and an API key.' };
  const properties = { Authorization, ...Object.fromEntries(optional) };
  return { type: 'object', properties, required: ['Authorization'] };
}

function channelsOf(name: OperationName) {
  const sent = ref(api[name].changes ? 'ChangeHeaders' : 'ReadHeaders');
  const request = { headers: sent, payload: ref(requestId(name)) };
  const replies = {
    success: { payload: ref(replyId(name)) },
    failure: { payload: ref('Failure') },
  };
  return {
    [idOf(name)]: { address: subjectOf(name), messages: { request } },
    // It goes to the request's reply subject.
    [`${idOf(name)}Reply`]: { address: null, messages: replies },
  };
}

function operationOf(name: OperationName) {
  const [id, reply] = [idOf(name), `${idOf(name)}Reply`];
  return {
    action: 'receive',
    title: name,
    channel: channel(id),
    messages: [message(id, 'request')],
    reply: {
      channel: channel(reply),
      messages: [message(reply, 'success'), message(reply, 'failure')],
    },
  };
}

/** The NATS door, from the platform's side: it receives requests, and sends events. */
export const asyncApi = () => ({
  asyncapi: '3.0.0',
  info: INFO,
  defaultContentType: 'application/json',
  servers: {
    nats: { host: '127.0.0.1:4222', protocol: 'nats', security: [{ type: 'userPassword' }] },
  },
  channels: {
    ...Object.fromEntries(OPERATIONS.flatMap((name) => Object.entries(channelsOf(name)))),
    events: {
      address: `${EVENT_SUBJECT_PREFIX}{project}.{sandbox}.{type}`,
      parameters: {
        project: { description: "The project's name." },
        sandbox: { description: "The sandbox's id." },
        type: { enum: lifecycleEvent.shape.type.options },
      },
      messages: { event: { payload: ref('LifecycleEvent') } },
    },
  },
  operations: {
    ...Object.fromEntries(OPERATIONS.map((name) => [idOf(name), operationOf(name)])),
    announce: {
      action: 'send',
      summary: 'A sandbox came to rest in another state. Delivery is at least once.',
      channel: channel('events'),
      messages: [message('events', 'event')],
    },
  },
  components: {
    schemas: {
      ReadHeaders: headers('traceparent'),
      ChangeHeaders: headers('Idempotency-Key', 'traceparent'),
      ...components('draft-7'),
    },
  },
});
