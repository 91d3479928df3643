const [LOAD, JUMP_IF_EQUAL, RETURN] = [0x20, 0x15, 0x06];
const [ALLOW, FAIL_WITH_EINVAL] = [0x7fff_0000, 0x0005_0016];
const [X86_64, MADVISE, MADV_HUGEPAGE] = [0xc000_003e, 28, 14];
/** Offsets in the kernel's `seccomp_data`. */
const AT = { call: 0, architecture: 4, lengthLow: 24, lengthHigh: 28, advice: 32 };

/**
 * A seccomp filter that refuses QEMU's request for huge pages on guest memory. Granted, it makes the
 * kernel read 4 MiB of the memory file at each fault, and a start needs a page here and a page there.
 */
export function smallPagesFilter(memoryBytes: number): Buffer {
  const tests = [
    [AT.architecture, X86_64],
    [AT.call, MADVISE],
    [AT.advice, MADV_HUGEPAGE],
    [AT.lengthLow, memoryBytes % 2 ** 32],
    [AT.lengthHigh, Math.floor(memoryBytes / 2 ** 32)],
  ] as const;
  return Buffer.concat([
    ...tests.flatMap(([offset, value], index) => [
      instruction(LOAD, offset),
      instruction(JUMP_IF_EQUAL, value, 2 * (tests.length - index) - 1),
    ]),
    instruction(RETURN, FAIL_WITH_EINVAL),
    instruction(RETURN, ALLOW),
  ]);
}

function instruction(code: number, operand: number, skipIfFalse = 0): Buffer {
  const bytes = Buffer.alloc(8);
  bytes.writeUInt16LE(code);
  bytes.writeUInt8(skipIfFalse, 3);
  bytes.writeUInt32LE(operand, 4);
  return bytes;
}
