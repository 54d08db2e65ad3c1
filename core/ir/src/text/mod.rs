//! The text form. `docs/text-form.md` describes it.

mod lexer;
mod parse;
mod parse_args;
mod print;

pub(crate) use print::print;

use crate::WeightKind;

const WEIGHT_KINDS: [(&str, WeightKind); 4] = [
    ("parameter", WeightKind::Parameter),
    ("buffer", WeightKind::Buffer),
    ("transient_buffer", WeightKind::TransientBuffer),
    ("constant", WeightKind::Constant),
];

fn is_word_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || character == '.'
}
