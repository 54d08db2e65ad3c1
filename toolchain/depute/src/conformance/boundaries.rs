//! Regions whose edges are awkward. They use common ops, so that most backends claim them.

use crate::Program;

const PROGRAMS: [&str; 11] = [
    "# One value is read twice, and one is returned twice.
     %x = input : f32[3, 5]  %a = aten.add.Tensor(%x, %x)  return (%a, %a, %x)",
    "# A value is needed both inside and outside.
     %x = input : f32[3, 5]  %a = aten.relu.default(%x)  %b = aten.mul.Tensor(%a, %x)  return (%b, %a)",
    "# There are no inputs.
     %w = parameter \"w\" [1.0, -2.0] : f32[2]  %a = aten.add.Tensor(%w, %w)  %b = aten.relu.default(%a)  return (%b)",
    "# The two halves have nothing to do with each other.
     %x = input : f32[4]  %y = input : f32[2, 2]  %a = aten.relu.default(%y)
     %b = aten.mul.Tensor(%x, %x)  return (%b, %a)",
    "# Tensors are empty or have no dims.
     %x = input : f32[0, 3]  %y = input : f32[]  %a = aten.relu.default(%x)
     %b = aten.add.Tensor(%y, %y)  return (%a, %b)",
    "# There are only views.
     %x = input : f32[3, 5]  %a = aten.permute.default(%x, [1, 0])  %b = aten.view.default(%a, [15])  return (%a, %b)",
    "# An input is only there for its shape.
     %x = input : f32[3]  %a = aten.ones_like.default(%x)  %b = aten.add.Tensor(%a, %a)  return (%b)",
    "# Only one of several results is used.
     %x = input : f32[3, 5]  %t = aten.max.dim(%x, 1)  %i = getitem(%t, 1)  return (%i)",
    "# A size shows only as a multiple, and is also used as a number.
     size n [1, 64]  %x = input : f32[2*n]  %a = aten.mul.Tensor(%x, n)  %b = aten.relu.default(%a)  return (%b)",
    "# The results are tiny.
     %x = input : f32[3, 5]  %a = aten.mul.Tensor(%x, 1e-8)  %b = aten.add.Tensor(%a, %a)  %c = aten.relu.default(%b)
     return (%b, %c)",
    "# State is read, updated and read again.
     %s = state buffer \"s\" [1.0, 2.0, 3.0] : f32[3]  %x = input : f32[1]  %a = aten.mul.Tensor(%s, %s)
     %u = aten.slice_scatter.default(%s, %x, 0, 1, 2)  %b = aten.add.Tensor(%u, %a)  write %s <- %u  return (%b)",
];

pub fn all() -> Vec<Program> {
    PROGRAMS.iter().map(|text| text.parse().unwrap_or_else(|error| panic!("{error} in {text}"))).collect()
}
