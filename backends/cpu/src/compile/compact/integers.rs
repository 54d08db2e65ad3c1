//! A quantized weight as the columns of a product, and the constants that its kernels read.

use depute_ir::quantization::{Granularity, Parameters, Scheme};
use depute_ir::{Builder, DType, NodeId, Result, Tensor};

use super::columns::Columns;
use super::{InputScales, packing};
use crate::fused::{CompactWeight, PANEL, WeightFormat};

#[derive(Clone)]
pub struct IntegerColumns {
    pub(super) columns: Columns,
    pub(super) format: WeightFormat,
    /// What is subtracted from unsigned integers and their zero points to make them signed.
    pub(super) shift: u8,
    /// The groups in each column.
    pub(super) groups: usize,
    /// One value for all, or one for each group of each column.
    pub(super) scales: Tensor,
    /// Likewise, before the shift. `None` stands for zeros.
    pub(super) zero_points: Option<Tensor>,
    /// Whether any is not zero after the shift.
    pub(super) has_zero_points: bool,
}

/// The values of [`IntegerColumns::scales`] or the like.
struct ByGroup {
    values: Vec<f32>,
    groups: usize,
}

impl ByGroup {
    fn get(&self, column: usize, group: usize) -> f32 {
        if let [only] = self.values[..] { only } else { self.values[column * self.groups + group] }
    }
}

impl IntegerColumns {
    /// `integers` is as [`Columns`] takes it. `None` if no kernel serves the scheme.
    pub fn new(integers: Tensor, scheme: &Scheme) -> Result<Option<IntegerColumns>> {
        let Parameters::Static { scales, zero_points, .. } = &scheme.parameters else { return Ok(None) };
        let columns = Columns::new(integers);
        let group_size = match scheme.granularity {
            Granularity::Tensor | Granularity::Channel { axis: 0 } => None,
            Granularity::Group { size } => Some(size),
            _ => return Ok(None),
        };
        let groups = group_size.map_or(1, |size| columns.depth() / size);
        let count = if scheme.granularity == Granularity::Tensor { 1 } else { columns.count() * groups };
        let has_all_values = [scales].into_iter().chain(zero_points).all(|values| values.layout().numel() == count);
        let fills_words = |format: WeightFormat| group_size.is_none_or(|size| size % format.per_word() == 0);
        if !scheme.dtype.is_8_bit() || !has_all_values || !fills_words(WeightFormat::Int8) {
            return Ok(None);
        }

        let is_signed = scheme.dtype == DType::I8;
        let nibble_shift = if is_signed { 0 } else { 8 };
        let is_int4 = scheme.range.end() - scheme.range.start() < 16
            && fills_words(WeightFormat::Int4)
            && columns.tensor.shape().len() == 3
            && fits_int4(&columns, nibble_shift)?;
        let format = if is_int4 { WeightFormat::Int4 } else { WeightFormat::Int8 };
        let shift = if is_int4 || is_signed { nibble_shift } else { 128 };
        let has_zero_points = match zero_points {
            Some(zero_points) => zero_points.to_vec::<f64>()?.iter().any(|value| *value != f64::from(shift)),
            None => shift != 0,
        };
        let (scales, zero_points) = (scales.clone(), zero_points.clone());
        Ok(Some(IntegerColumns { columns, format, shift, groups, scales, zero_points, has_zero_points }))
    }

    pub fn count(&self) -> usize {
        self.columns.count()
    }

    pub fn depth(&self) -> usize {
        self.columns.depth()
    }

    pub fn has_zero_points(&self) -> bool {
        self.has_zero_points
    }

    /// Equal for live weights that give the same constants.
    pub(super) fn identity(&self) -> String {
        let zero_points = self.zero_points.as_ref().map(Tensor::identity);
        format!("{} {:?} {} {zero_points:?}", self.columns.tensor.identity(), self.format, self.scales.identity())
    }

    fn scales(&self) -> Result<ByGroup> {
        let values = self.scales.to_vec::<f64>()?.into_iter().map(|scale| scale as f32).collect();
        Ok(ByGroup { values, groups: self.groups })
    }

    fn zero_points(&self) -> Result<ByGroup> {
        let given = self.zero_points.as_ref().map_or(Ok(vec![0.0]), Tensor::to_vec::<f64>)?;
        let values = given.into_iter().map(|zero_point| (zero_point - f64::from(self.shift)) as f32).collect();
        Ok(ByGroup { values, groups: self.groups })
    }

    /// `[batch, panel, row, PANEL]`, where `fill` gives the rows of one column.
    fn in_panels(
        &self,
        dtype: DType,
        rows: usize,
        mut fill: impl FnMut(usize, &mut [f64]) -> Result<()>,
    ) -> Result<Tensor> {
        let per_batch = self.columns.per_batch();
        let panels = per_batch.div_ceil(PANEL);
        let mut values = vec![0.0; rows];
        Tensor::filled(dtype, &[self.columns.batches(), panels, rows, PANEL], |mut tensor| {
            for column in 0..self.count() {
                fill(column, &mut values)?;
                let panel = column / per_batch * panels + column % per_batch / PANEL;
                let lane = column % per_batch % PANEL;
                values
                    .iter()
                    .enumerate()
                    .for_each(|(row, value)| tensor.set((panel * rows + row) * PANEL + lane, *value));
            }
            Ok(())
        })
    }

    fn emit_by_group(&self, builder: &mut Builder, name: &str, parameters: ByGroup) -> Result<NodeId> {
        let tensor = self.in_panels(DType::F32, self.groups, |column, values| {
            values.iter_mut().enumerate().for_each(|(group, value)| *value = parameters.get(column, group).into());
            Ok(())
        })?;
        Ok(builder.constant(name, tensor))
    }

    /// All but the sums.
    pub(super) fn emit(&self, builder: &mut Builder) -> Result<CompactWeight> {
        let panels = builder.constant("panels", packing::of_integers(self.columns.clone(), self.shift, self.format)?);
        let scales = self.emit_by_group(builder, "scales", self.scales()?)?;
        let zero_points = self.has_zero_points.then(|| self.emit_by_group(builder, "zero_points", self.zero_points()?));
        Ok(CompactWeight {
            format: self.format,
            panels,
            scales: Some(scales),
            zero_points: zero_points.transpose()?,
            sums: None,
        })
    }

    pub(super) fn emit_sums(&self, builder: &mut Builder, input: InputScales) -> Result<NodeId> {
        let are_integers = input == InputScales::One && self.groups == 1 && !self.has_zero_points;
        let scales = self.scales()?;
        let zero_points = self.zero_points()?;
        let size = self.depth() / self.groups;
        let mut integers = vec![0; self.depth()];
        let sums = self.in_panels(if are_integers { DType::I32 } else { DType::F32 }, 1, |column, total| {
            self.columns.read_integers(column, self.shift, &mut integers)?;
            total[0] = 0.0;
            for (group, values) in integers.chunks(size).enumerate() {
                let steps = f64::from(sum(values)) - size as f64 * f64::from(zero_points.get(column, group));
                total[0] += if are_integers { steps } else { steps * f64::from(scales.get(column, group)) };
            }
            Ok(())
        })?;
        Ok(builder.constant("sums", sums))
    }

    /// The words, scales and sums of an `IntegerDepthwiseOp`. Each batch must be one column of one channel.
    pub fn as_depthwise(&self, builder: &mut Builder) -> Result<[NodeId; 3]> {
        let channels = self.count().next_multiple_of(PANEL);
        let width = self.columns.tensor.shape().iter().rev().nth(1).copied().unwrap_or(1);
        let planes = (self.depth() / width).div_ceil(4);
        let given_scales = self.scales()?;
        let mut scales = vec![0.0; channels];
        let mut sums = vec![0; channels];
        let mut taps = vec![0; self.depth()];
        let words = Tensor::filled(DType::I32, &[planes, width, channels], |words| {
            for channel in 0..self.count() {
                self.columns.read_integers(channel, self.shift, &mut taps)?;
                for (tap, weight) in taps.iter().enumerate() {
                    let row = tap / width;
                    let word = (row / 4 * width + tap % width) * channels + channel;
                    words.bytes[4 * word + row % 4] = *weight as u8;
                }
                scales[channel] = given_scales.get(channel, 0).into();
                sums[channel] = sum(&taps).into();
            }
            Ok(())
        })?;
        Ok([
            builder.constant("taps", words),
            builder.constant("scales", Tensor::from_values::<f64>(DType::F32, &[channels], &scales)?),
            builder.constant("sums", Tensor::from_values::<i64>(DType::I32, &[channels], &sums)?),
        ])
    }
}

fn sum(integers: &[i8]) -> i32 {
    integers.iter().map(|value| i32::from(*value)).sum()
}

/// A range that an export states is only a promise, so the values are looked at.
fn fits_int4(columns: &Columns, shift: u8) -> Result<bool> {
    let mut values = vec![0; columns.depth()];
    for column in 0..columns.count() {
        columns.read_integers(column, shift, &mut values)?;
        if values.iter().fold(0, |seen, value| seen | value.wrapping_add(8) as u8) >= 16 {
            return Ok(false);
        }
    }
    Ok(true)
}
