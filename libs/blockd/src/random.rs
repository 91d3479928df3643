//! Unguessable names, from the kernel's generator.

use crate::error::{Context, Result};
use rustix::rand::{GetRandomFlags, getrandom};

/// 128 random bits as 32 hexadecimal digits.
pub fn name() -> Result<String> {
    let mut bits = [0u8; 16];
    // Requests of up to 256 bytes are never answered in part.
    getrandom(&mut bits, GetRandomFlags::empty()).context("draw random bytes")?;
    Ok(format!("{:032x}", u128::from_le_bytes(bits)))
}

/// A version 4 UUID in its text form.
pub fn uuid() -> Result<String> {
    Ok(uuid_text(4, &name()?))
}

/// Writes 32 hexadecimal digits as a UUID of this version, which takes the place of two of them.
pub fn uuid_text(version: u8, hex: &str) -> String {
    let [a, b, c, d, e] = [0..8, 8..12, 13..16, 17..20, 20..32].map(|group| &hex[group]);
    format!("{a}-{b}-{version}{c}-8{d}-{e}")
}
