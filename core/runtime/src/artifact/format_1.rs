//! The migration from format 1. It is frozen: nothing here or in `format_1_ops.txt` may change.
//!
//! Format 1 has no sections and no blob versions, and gives a call's arguments by position alone.

use hashbrown::HashSet;

use super::description::Description;
use super::{codec, wire};
use crate::Result;

/// A line for each op of release 1: its name, and then those of its parameters.
const OPS: &str = include_str!("format_1_ops.txt");

pub(super) fn read_file(bytes: &[u8]) -> Result<Description> {
    let (program, segment_sizes) = codec::decode(bytes)?;
    Ok(migrate(program, segment_sizes))
}

pub(super) fn read_blob(bytes: &[u8]) -> Result<Description> {
    Ok(migrate(codec::decode(bytes)?, Vec::new()))
}

fn migrate(program: wire::Program, segment_sizes: Vec<u64>) -> Description {
    let mentioned: HashSet<&str> = program.strings.iter().map(String::as_str).collect();
    let is_mentioned = |line: &&str| line.split(' ').next().is_some_and(|op| mentioned.contains(op));
    let signatures = OPS.lines().filter(is_mentioned).map(signature).collect();
    drop(mentioned);
    Description { program, signatures, segment_sizes, ..Description::default() }
}

fn signature(line: &str) -> wire::Signature {
    let mut words = line.split(' ').map(str::to_owned);
    wire::Signature { op: words.next().unwrap_or_default(), parameters: words.collect() }
}

#[cfg(test)]
mod tests {
    use depute_ir::{Arg, Op};

    use super::*;

    /// So an op may gain parameters that have defaults, but may not lose or rename any.
    #[test]
    fn every_call_of_release_1_fits_todays_table() {
        for wire::Signature { op, parameters } in OPS.lines().map(signature) {
            let named = parameters.iter().map(|name| (name.as_str(), Arg::None)).collect();
            let today = Op::find(&op).unwrap_or_else(|| panic!("{op} is gone"));
            today.schema().bind(named).unwrap();
        }
    }
}
