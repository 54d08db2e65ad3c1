//! A program as a delegate's blob, for the backends whose compiled form is itself a program.
//!
//! A blob keeps its bytes when its artifact is lowered further, so it states its own format.

use depute_ir::{Compiled, Delegate, NodeView, Program};

use super::description::Description;
use super::{FORMAT_VERSION, damaged, decode, encode, format_1};
use crate::{Error, Result};

/// It is followed by the format version. A blob of format 1 starts with a bincode integer, which never starts so.
const MARK: u8 = 0xff;

/// The program's weights become the constants.
pub fn write(program: &Program) -> Result<Compiled> {
    let (description, constants) = encode::program(program)?;
    let mut blob = vec![MARK, FORMAT_VERSION as u8];
    blob.extend(description.to_bytes()?);
    Ok(Compiled::new(blob, constants))
}

/// The program that [`write()`] wrote, in this release or an earlier one.
pub fn read(compiled: &Compiled) -> Result<Program> {
    let description = match &compiled.blob[..] {
        [MARK, 2, sections @ ..] => Description::from_bytes(sections)?,
        [MARK, later @ 3..=u8::MAX, ..] => return Err(Error::TooNew { found: (*later).into(), known: FORMAT_VERSION }),
        unmarked => format_1::read_blob(unmarked)?,
    };
    decode::program(description, &compiled.constants)
}

/// Like [`read`], and checks that the program takes and gives as many tensors as the delegate, of the same dtypes.
pub fn program_of(delegate: &Delegate) -> Result<Program> {
    let program = read(&delegate.compiled)?;
    let graph = program.graph();
    let dtype_of = |node: NodeView<'_>| node.tensor().map(|tensor| tensor.dtype);
    let inputs = graph.inputs().map(dtype_of);
    let outputs = graph.outputs().iter().map(|id| dtype_of(graph.node(*id)));
    let takes_the_inputs = inputs.eq(delegate.inputs.iter().map(|tensor| Some(tensor.dtype)));
    let gives_the_outputs = outputs.eq(delegate.outputs.iter().map(|tensor| Some(tensor.dtype)));
    if !takes_the_inputs || !gives_the_outputs {
        return Err(damaged("the compiled code does not have its delegate's signature"));
    }
    Ok(program)
}

#[cfg(test)]
mod tests {
    use depute_ir::{DType, TensorType};

    use super::*;

    fn negation() -> Compiled {
        write(&"%x = input : f32[2]  %y = aten.neg.default(%x)  return (%y)".parse().unwrap()).unwrap()
    }

    #[test]
    fn a_blob_must_have_its_delegates_signature() {
        let fits = |inputs: &[DType], outputs: &[DType]| {
            let types = |dtypes: &[DType]| dtypes.iter().map(|dtype| TensorType::new(*dtype, [2])).collect();
            let mut delegate = Delegate::new("negate".into(), "any".into(), types(inputs), types(outputs));
            delegate.compiled = negation();
            program_of(&delegate).is_ok()
        };
        assert!(fits(&[DType::F32], &[DType::F32]));
        assert!(!fits(&[], &[DType::F32]));
        assert!(!fits(&[DType::I32], &[DType::F32]));
        assert!(!fits(&[DType::F32], &[DType::I32]));
    }

    #[test]
    fn a_blob_of_a_later_format_asks_for_an_upgrade() {
        let mut compiled = negation();
        compiled.blob[1] += 1;
        assert!(matches!(read(&compiled), Err(Error::TooNew { .. })));
    }
}
