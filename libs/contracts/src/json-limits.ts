export const MAX_JSON_DEPTH = 64;

const [QUOTE, BACKSLASH, COMMA] = [0x22, 0x5c, 0x2c];
const [OPEN_LIST, CLOSE_LIST, OPEN_MAP, CLOSE_MAP] = [0x5b, 0x5d, 0x7b, 0x7d];

/**
 * Says which limit a JSON text passes, if any, without parsing it. A schema reports every bad
 * element, at a cost thousands of times its two bytes, so a limit on bytes is not enough.
 */
export function excessOfJson(bytes: Uint8Array, maxValues: number): string | undefined {
  let [values, depth, inString] = [1, 0, false];
  for (let at = 0; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) inString = !inString;
    else if (inString) at += byte === BACKSLASH ? 1 : 0;
    else if (byte === CLOSE_LIST || byte === CLOSE_MAP) depth--;
    else if (byte === COMMA || byte === OPEN_LIST || byte === OPEN_MAP) {
      if (++values > maxValues) return `holds more than ${maxValues} JSON values`;
      if (byte !== COMMA && ++depth > MAX_JSON_DEPTH)
        return `is nested more than ${MAX_JSON_DEPTH} deep`;
    }
  }
  return undefined;
}
