//! Little-endian fields at fixed offsets. Callers check the buffer's length first.

pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array_at(bytes, at))
}

pub fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(array_at(bytes, at))
}

pub fn array_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[at..at + N]);
    field
}

pub fn put(bytes: &mut [u8], at: usize, field: impl AsRef<[u8]>) {
    bytes[at..at + field.as_ref().len()].copy_from_slice(field.as_ref());
}
