import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { ending, killConfined, spawnConfined, toolFailure } from './confined';
import { BLOCK_BYTES } from './ext4/scratch-disk';

const TIMEOUT_MS = 600_000;
const LARGEST_DISK_BYTES = 1024 ** 4;
/** The same in every image, so that equal layers give equal bytes. */
const UUID = '0ff5b007-6c1d-4e0a-9b52-7d3a81c4e96f';
const HASH_SEED = '5e1f0a3c-92b7-4d68-8c41-b0e7d2a6f359';

/** Stands in for the host's settings. The features are those of the built-in template's disk. */
export const MKE2FS_CONFIG = `[defaults]
	base_features = sparse_super,large_file,filetype,resize_inode,dir_index,ext_attr
	default_mntopts = acl,user_xattr
	enable_periodic_fsck = 0
	blocksize = 4096
	inode_size = 256
	inode_ratio = 16384

[fs_types]
	ext4 = {
		features = has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize
	}
`;

/** Makes an empty ext4 in the file `image` of `dir`, which is one hole of `diskBytes`. */
export async function makeFilesystem(
  dir: string,
  image: string,
  diskBytes: number,
  signal: AbortSignal,
): Promise<void> {
  await writeFile(join(dir, 'mke2fs.conf'), MKE2FS_CONFIG);
  // Holes read as zeros, so neither mke2fs nor a guest need clear inode tables or the journal.
  const options = ['assume_storage_prezeroed=1', 'nodiscard', 'root_owner=0:0'];
  options.push(`hash_seed=${HASH_SEED}`);
  if (diskBytes < LARGEST_DISK_BYTES) options.push(`resize=${LARGEST_DISK_BYTES / BLOCK_BYTES}`);
  const argv = ['mke2fs', '-qF', '-t', 'ext4', '-T', 'default', '-m', '0', '-U', UUID];
  // The descriptors stay in one table, which is where the reader looks for them.
  argv.push('-O', '^meta_bg', '-E', options.join(','), image);
  signal.throwIfAborted();
  const child = spawnConfined(dir, argv, {
    MKE2FS_CONFIG: 'mke2fs.conf',
    EXT2FS_NO_MTAB_OK: '1',
  });
  let output = '';
  for (const stream of [child.stdout, child.stderr]) {
    stream.on('data', (text: Buffer) => (output = (output + text.toString()).slice(0, 2000)));
  }
  const kill = () => killConfined(child);
  const timer = setTimeout(kill, TIMEOUT_MS);
  signal.addEventListener('abort', kill);
  const failure = await ending(child);
  clearTimeout(timer);
  signal.removeEventListener('abort', kill);
  signal.throwIfAborted();
  if (failure) throw toolFailure('mke2fs', `${output}${failure}`);
}
