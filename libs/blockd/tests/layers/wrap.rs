//! Writers of ZFiles and tars that follow the specifications, and share no code with blockd's.

pub const LZ4: u8 = 1;
pub const ZSTD: u8 = 2;

/// overlaybd's CRC-32C, with no inversion at either end.
fn crc(seed: u32, bytes: &[u8]) -> [u8; 4] {
    (!crc32c::crc32c_append(!seed, bytes)).to_le_bytes()
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub algorithm: u8,
    pub block: usize,
    pub sums: bool,
    pub digests: bool,
    /// The header says everything, and the trailer is junk.
    pub overwritten: bool,
}

/// No checksum of any kind, so that changed bytes reach the code behind the checks.
pub const BARE: Shape = Shape {
    algorithm: ZSTD,
    block: 4096,
    sums: false,
    digests: false,
    overwritten: false,
};

pub fn zfile(plain: &[u8], shape: Shape) -> Vec<u8> {
    let (mut data, mut index) = (Vec::new(), Vec::new());
    for block in plain.chunks(shape.block) {
        let mut packed = vec![0; 2 * block.len() + 64];
        let len = match shape.algorithm {
            LZ4 => lz4_flex::block::compress_into(block, &mut packed).unwrap(),
            _ => zstd::bulk::compress_to_buffer(block, &mut packed, 1).unwrap(),
        };
        packed.truncate(len);
        if shape.sums {
            packed.extend(crc(100_007, &packed));
        }
        index.extend((packed.len() as u32).to_le_bytes());
        data.extend(packed);
    }
    let header = |flags: u64, valid: bool| {
        let flags = flags | (u64::from(shape.digests) << 4);
        let sizes = [512 + data.len(), index.len() / 4, plain.len()];
        let mut header = b"ZFile\0\x01\0tuji.yyf@Alibaba\x60\0\0\0\0\0\0\0".to_vec();
        header.extend(flags.to_le_bytes());
        header.extend(sizes.map(|size| (size as u64).to_le_bytes()).as_flattened());
        header.extend(crc(0, &index));
        header.resize(512, 0);
        if !valid {
            header[40..68].fill(0);
        }
        header[72..76].copy_from_slice(&(shape.block as u32).to_le_bytes());
        (header[76], header[88]) = (shape.algorithm, shape.sums.into());
        let digest = crc(0, &header);
        header[28..32].copy_from_slice(&digest);
        header
    };
    let [first, last] = match shape.overwritten {
        true => [header(0b1011, true), vec![0xee; 512]],
        false => [header(0b0011, false), header(0b0110, true)],
    };
    [first, data, index, last].concat()
}

/// Gives a tar header its checksum.
pub fn sign(header: &mut [u8]) {
    header[148..156].fill(b' ');
    let sum: u32 = header[..512].iter().map(|&byte| u32::from(byte)).sum();
    header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
}

pub fn tar_entry(kind: u8, stated_size: usize, body: &[u8]) -> Vec<u8> {
    let mut entry = vec![0; 512];
    entry[..5].copy_from_slice(b"layer");
    entry[124..135].copy_from_slice(format!("{stated_size:011o}").as_bytes());
    entry[156] = kind;
    entry[257..265].copy_from_slice(b"ustar\x0000");
    sign(&mut entry);
    entry.extend(body);
    entry.resize(entry.len().next_multiple_of(512), 0);
    entry
}

pub fn ustar(file: &[u8]) -> Vec<u8> {
    [tar_entry(b'0', file.len(), file), vec![0; 1024]].concat()
}

/// The size is in the PAX record alone.
pub fn pax(file: &[u8]) -> Vec<u8> {
    let records = format!("11 mtime=1\n19 size={:010}\n", file.len());
    let extension = tar_entry(b'x', records.len(), records.as_bytes());
    [extension, tar_entry(b'0', 0, file), vec![0; 1024]].concat()
}
