//! The length and the CRC-32C of some bytes, which tell damage, though not forgery.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checksum {
    pub bytes: u64,
    pub crc32c: u32,
}

impl Checksum {
    pub fn of_file(path: &Path) -> io::Result<Self> {
        let (mut file, mut sum) = (BufReader::with_capacity(1 << 20, File::open(path)?), Self::default());
        while let bytes @ [_, ..] = file.fill_buf()? {
            let length = bytes.len();
            sum.add(bytes);
            file.consume(length);
        }
        Ok(sum)
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.crc32c = crc32c::crc32c_append(self.crc32c, bytes);
    }
}
