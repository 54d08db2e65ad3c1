//! Makes compact weights: from a model's own integers, from floats that it rounds, or from bf16.

mod columns;
mod integers;
mod packing;
mod rounding;

use depute_ir::{Builder, NodeId, Result, Tensor};
use hashbrown::HashMap;

use crate::fused::{CompactWeight, WeightFormat};
use columns::Columns;
pub use integers::IntegerColumns;

/// How many scales a product's quantized input has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InputScales {
    One,
    ByRow,
}

/// The weights of one new graph. Those that are read alike, as a head and the embedding tied to it are, are made once.
#[derive(Default)]
pub struct CompactWeights {
    /// Each is kept with what it was made from, whose address is part of its key.
    made: HashMap<String, (CompactWeight, IntegerColumns)>,
    rounded: HashMap<String, Option<IntegerColumns>>,
}

impl CompactWeights {
    /// `input` is `None` for an input of floats.
    pub fn of_integers(
        &mut self,
        builder: &mut Builder,
        columns: &IntegerColumns,
        input: Option<InputScales>,
    ) -> Result<CompactWeight> {
        let key = columns.identity();
        let weight = match self.made.get(&key) {
            Some((known, _)) => known.clone(),
            None => columns.emit(builder)?,
        };
        self.made.entry(key).or_insert_with(|| (weight.clone(), columns.clone()));
        let sums: Option<NodeId> = input.map(|input| columns.emit_sums(builder, input)).transpose()?;
        Ok(CompactWeight { sums, ..weight })
    }

    /// `floats` is `[batch, column, taps..., channel]`, and each column is first multiplied by its `scale`.
    /// `None` if it cannot be rounded to integers, because a value is not finite.
    pub fn of_floats(
        &mut self,
        builder: &mut Builder,
        floats: &Tensor,
        scale: Option<&[f64]>,
        format: WeightFormat,
    ) -> Result<Option<CompactWeight>> {
        let columns = Columns::new(floats.clone());
        let scale: Option<Vec<f32>> = scale.map(|scale| scale.iter().map(|factor| *factor as f32).collect());
        if format == WeightFormat::Bf16 {
            let panels = builder.constant("panels", packing::of_floats(columns, scale)?);
            return Ok(Some(CompactWeight { format, panels, scales: None, zero_points: None, sums: None }));
        }
        let key = format!("{} {scale:?} {format:?}", floats.identity());
        let integers = match self.rounded.get(&key) {
            Some(known) => known.clone(),
            None => rounding::to_integers(&columns, scale.as_deref(), format)?,
        };
        self.rounded.insert(key, integers.clone());
        integers.map(|integers| self.of_integers(builder, &integers, None)).transpose()
    }
}
