//! The talk with the supplier. It has a stream of its own: among the requests, answers could queue
//! behind the very ones that wait for them.

use super::{CHUNK_BYTES, Notice, Supplier};
use serde::Deserialize;
use std::io::{self, BufRead, Read, Write};

const MAX_LINE_BYTES: u64 = 16 << 10;

/// A line, which that many `bytes` follow.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Answer {
    id: u64,
    #[serde(default)]
    bytes: u64,
    error: Option<String>,
}

/// Writes a notice as a line of JSON.
pub fn tell(notice: &Notice, mut output: impl Write) -> io::Result<()> {
    let mut line = serde_json::to_vec(notice)?;
    line.push(b'\n');
    output.write_all(&line)
}

/// Hands answers to `supplier` until the input ends.
pub fn listen(supplier: &Supplier, mut input: impl BufRead) -> io::Result<()> {
    loop {
        let mut line = Vec::new();
        let mut limited = input.by_ref().take(MAX_LINE_BYTES);
        if limited.read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        let answer: Answer = serde_json::from_slice(&line)?;
        let mut body = input.by_ref().take(answer.bytes);
        // One byte more than a chunk is enough to have it refused.
        let mut bytes = vec![0; answer.bytes.min(CHUNK_BYTES + 1) as usize];
        body.read_exact(&mut bytes)?;
        io::copy(&mut body, &mut io::sink())?;
        supplier.answer(answer.id, answer.error.as_deref().map_or(Ok(bytes), Err));
    }
}
