/** Each round of ext4's shortened MD4: its mix, its constant, and the order of words and shifts. */
const ROUNDS = [
  {
    mix: (x: number, y: number, z: number) => z ^ (x & (y ^ z)),
    constant: 0,
    words: [0, 1, 2, 3, 4, 5, 6, 7],
    shifts: [3, 7, 11, 19],
  },
  {
    mix: (x: number, y: number, z: number) => (x & y) + ((x ^ y) & z),
    constant: 0x5a827999,
    words: [1, 3, 5, 7, 0, 2, 4, 6],
    shifts: [3, 5, 9, 13],
  },
  {
    mix: (x: number, y: number, z: number) => x ^ y ^ z,
    constant: 0x6ed9eba1,
    words: [3, 7, 2, 6, 1, 5, 0, 4],
    shifts: [3, 9, 11, 15],
  },
];

export interface HashSettings {
  seed: [number, number, number, number];
  /** Whether bytes above 127 count as negative, as on the machine that made the filesystem. */
  signed: boolean;
}

/** The `half_md4` hash that orders an indexed directory. `name` is bytes, as latin1. */
export function nameHash(name: string, { seed, signed }: HashSettings): number {
  let state = seed;
  const input = new Int32Array(8);
  for (let start = 0; start < name.length; start += 32) {
    input.fill((name.length - start) * 0x01010101);
    for (let at = 0; at < 32 && start + at < name.length; at++) {
      const byte = name.charCodeAt(start + at);
      input[at >> 2] = ((input[at >> 2] ?? 0) << 8) + (signed ? (byte << 24) >> 24 : byte);
    }
    let [a, b, c, d] = state;
    for (const { mix, constant, words, shifts } of ROUNDS) {
      words.forEach((word, step) => {
        const sum = (a + mix(b, c, d) + (input[word] ?? 0) + constant) | 0;
        const shift = shifts[step % 4] ?? 0;
        [a, b, c, d] = [d, (sum << shift) | (sum >>> (32 - shift)), b, c];
      });
    }
    state = [(state[0] + a) | 0, (state[1] + b) | 0, (state[2] + c) | 0, (state[3] + d) | 0];
  }
  // The lowest bit is the index's own.
  return (state[1] & ~1) >>> 0;
}
