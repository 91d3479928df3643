//! A repeatable source of test input (xorshift).

pub struct Seeded(pub u64);

impl Seeded {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 % bound as u64) as usize
    }

    /// Fewer than `bound` bytes, drawn from `alphabet`.
    pub fn bytes(&mut self, bound: usize, alphabet: &[u8]) -> Vec<u8> {
        (0..self.below(bound))
            .map(|_| alphabet[self.below(alphabet.len())])
            .collect()
    }
}
