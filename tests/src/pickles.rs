//! Takes the pickle out of an archive's first weight, and puts another in.

use crate::Case;
use crate::hostile::{entries, stored, zipped};

const WEIGHT: &str = "/weight_0";
const PICKLE: &str = "/data.pkl";

/// The `torch.save` file of a case's first weight.
pub fn saved_weight(case: &Case) -> Vec<u8> {
    entry(case.files["model.pt2"].bytes().unwrap(), WEIGHT)
}

/// The pickle in that file.
pub fn pickle(case: &Case) -> Vec<u8> {
    entry(&saved_weight(case), PICKLE)
}

/// The case's archive with another file for its first weight.
pub fn with_saved_weight(case: &Case, file: &[u8]) -> Vec<u8> {
    with_entry(case.files["model.pt2"].bytes().unwrap(), WEIGHT, file)
}

/// The case's archive with another pickle for its first weight, and right checksums.
pub fn with_pickle(case: &Case, pickle: &[u8]) -> Vec<u8> {
    with_saved_weight(case, &with_entry(&saved_weight(case), PICKLE, pickle))
}

fn entry(zip: &[u8], ending: &str) -> Vec<u8> {
    entries(zip).into_iter().find(|(name, _)| name.ends_with(ending)).unwrap().1
}

fn with_entry(zip: &[u8], ending: &str, contents: &[u8]) -> Vec<u8> {
    let mut parts = entries(zip);
    parts.iter_mut().find(|(name, _)| name.ends_with(ending)).unwrap().1 = contents.to_vec();
    zipped(&parts, stored())
}
