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
    let hex = name()?;
    let (a, b, c, d, e) = (
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..],
    );
    Ok(format!("{a}-{b}-4{c}-8{d}-{e}"))
}
