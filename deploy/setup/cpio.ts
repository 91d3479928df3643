export type CpioEntry =
  | { type: 'directory'; name: string }
  | { type: 'file'; name: string; permissions: number; content: Buffer }
  | { type: 'character-device'; name: string; major: number; minor: number };

/** Writes a newc archive. Root owns everything and all times are 0, so it is reproducible. */
export function cpioArchive(entries: CpioEntry[]): Buffer {
  const records = entries.map((entry, index) => {
    const inode = index + 1;
    switch (entry.type) {
      case 'directory':
        return record(entry.name, inode, 0o040755);
      case 'file':
        return record(entry.name, inode, 0o100000 | entry.permissions, entry.content);
      case 'character-device':
        return record(entry.name, inode, 0o020600, undefined, [entry.major, entry.minor]);
    }
  });
  return Buffer.concat([...records, record('TRAILER!!!', 0, 0)]);
}

function record(
  name: string,
  inode: number,
  mode: number,
  content: Buffer = Buffer.alloc(0),
  device = [0, 0],
): Buffer {
  const nameBytes = Buffer.from(`${name}\0`);
  // Inode, mode, uid, gid, links, mtime, size, the holding device, this device, name size, sum.
  const fields = [inode, mode, 0, 0, 1, 0, content.length, 0, 0, ...device, nameBytes.length, 0];
  const header = `070701${fields.map((field) => field.toString(16).padStart(8, '0')).join('')}`;
  return Buffer.concat([
    aligned(Buffer.concat([Buffer.from(header), nameBytes])),
    aligned(content),
  ]);
}

function aligned(bytes: Buffer): Buffer {
  return Buffer.concat([bytes], Math.ceil(bytes.length / 4) * 4);
}
