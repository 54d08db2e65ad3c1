//! The only use of bincode.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Without a limit, a few bytes can ask the decoder for any amount of memory.
const MOST_BYTES: usize = 1 << 30;

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    bincode::serde::encode_to_vec(value, bincode::config::standard())
        .map_err(|error| std::io::Error::other(error.to_string()).into())
}

pub(super) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    let config = bincode::config::standard().with_limit::<MOST_BYTES>();
    match bincode::serde::borrow_decode_from_slice(bytes, config) {
        Ok((value, read)) if read == bytes.len() => Ok(value),
        Ok(_) => Err(Error::Damaged("there are extra bytes after the program".into())),
        Err(error) => Err(Error::Damaged(format!("the program cannot be decoded: {error}"))),
    }
}
