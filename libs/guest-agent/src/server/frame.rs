//! Framing that finds its place again wherever a snapshot cuts the stream.

use memchr::memchr2_iter;

// Neither byte occurs in UTF-8, so text is never escaped.
const DELIMITER: u8 = 0xc0;
const ESCAPE: u8 = 0xc1;
/// An escaped byte is sent as ESCAPE, then the byte with this bit flipped.
const FLIP: u8 = 0x20;
const PREFIX_BYTES: usize = 8;
const MAX_PART_BYTES: usize = 1 << 20;
const MAX_FRAME_BYTES: usize = PREFIX_BYTES + 2 * MAX_PART_BYTES;

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
}

pub fn encode(header: &[u8], payload: &[u8]) -> Vec<u8> {
    let mut wire = Vec::with_capacity(header.len() + payload.len() + payload.len() / 64 + 32);
    wire.push(DELIMITER);
    let [header_length, payload_length] = [header, payload].map(|p| (p.len() as u32).to_le_bytes());
    for part in [&header_length, &payload_length, header, payload] {
        let mut start = 0;
        for at in memchr2_iter(DELIMITER, ESCAPE, part) {
            wire.extend_from_slice(&part[start..at]);
            wire.extend_from_slice(&[ESCAPE, part[at] ^ FLIP]);
            start = at + 1;
        }
        wire.extend_from_slice(&part[start..]);
    }
    wire.push(DELIMITER);
    wire
}

#[derive(Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    escaped: bool,
    /// False until a delimiter: at the start, and after anything that spoils the frame.
    in_frame: bool,
}

impl Decoder {
    pub fn push(&mut self, chunk: &[u8], frames: &mut Vec<Frame>) {
        let mut start = 0;
        for at in memchr2_iter(DELIMITER, ESCAPE, chunk) {
            self.append(&chunk[start..at]);
            start = at + 1;
            if chunk[at] == DELIMITER {
                frames.extend(self.finish());
            } else {
                self.in_frame &= !self.escaped;
                self.escaped = true;
            }
        }
        self.append(&chunk[start..]);
    }

    fn append(&mut self, run: &[u8]) {
        let first = self.bytes.len();
        self.in_frame &= first + run.len() <= MAX_FRAME_BYTES;
        if self.in_frame && !run.is_empty() {
            self.bytes.extend_from_slice(run);
            if std::mem::take(&mut self.escaped) {
                self.bytes[first] ^= FLIP;
            }
        }
    }

    fn finish(&mut self) -> Option<Frame> {
        let fresh = Self {
            in_frame: true,
            ..Self::default()
        };
        let Self {
            bytes,
            escaped,
            in_frame,
        } = std::mem::replace(self, fresh);
        let (header_length, rest) = bytes.split_first_chunk()?;
        let (payload_length, body) = rest.split_first_chunk()?;
        let (header, payload) =
            body.split_at_checked(u32::from_le_bytes(*header_length) as usize)?;
        let whole =
            in_frame && !escaped && payload.len() == u32::from_le_bytes(*payload_length) as usize;
        (whole && header.len().max(payload.len()) <= MAX_PART_BYTES).then(|| Frame {
            header: header.into(),
            payload: payload.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::Seeded;

    const AWKWARD: &[u8] = &[
        DELIMITER,
        ESCAPE,
        DELIMITER ^ FLIP,
        ESCAPE ^ FLIP,
        0,
        0,
        1,
        b'a',
    ];

    fn decode(wire: &[u8], chunk_bytes: usize) -> Vec<Frame> {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        wire.chunks(chunk_bytes)
            .for_each(|chunk| decoder.push(chunk, &mut frames));
        frames
    }

    #[test]
    fn matches_the_documented_bytes() {
        let wire = b"\xc0\x02\0\0\0\x03\0\0\0{}\xc1\xe0a\xc1\xe1\xc0";
        assert_eq!(encode(b"{}", b"\xc0a\xc1"), wire);
    }

    #[test]
    fn a_cut_anywhere_loses_only_the_cut_frame() {
        let (cut, next) = (encode(b"cut", AWKWARD), encode(b"next", AWKWARD));
        for at in 1..cut.len() - 1 {
            for fragment in [&cut[..at], &cut[at..]] {
                let frames = decode(&[fragment, &next].concat(), 3);
                assert_eq!(
                    frames,
                    [Frame {
                        header: b"next".into(),
                        payload: AWKWARD.into()
                    }]
                );
            }
        }
    }

    #[test]
    fn drops_oversized_frames_in_bounded_memory() {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        decoder.push(&encode(b"", &vec![0; MAX_PART_BYTES + 1]), &mut frames);
        for _ in 0..8 {
            decoder.push(&vec![0; MAX_PART_BYTES], &mut frames);
            assert!(decoder.bytes.len() <= MAX_FRAME_BYTES);
        }
        decoder.push(&encode(b"", &vec![0; MAX_PART_BYTES]), &mut frames);
        assert_eq!(frames.len(), 1);
    }

    #[test]
    fn a_frame_survives_any_noise_before_it() {
        let mut random = Seeded(2);
        for _ in 0..10_000 {
            let sent = Frame {
                header: random.bytes(200, AWKWARD),
                payload: random.bytes(200, AWKWARD),
            };
            let wire = [
                random.bytes(40, AWKWARD),
                encode(&sent.header, &sent.payload),
            ]
            .concat();
            assert_eq!(decode(&wire, 1 + random.below(50)).last(), Some(&sent));
        }
    }
}
