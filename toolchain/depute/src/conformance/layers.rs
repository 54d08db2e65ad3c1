//! The float layers that accelerators commonly fuse: a product, then a batch norm, a residual and an activation.

use depute_ir::{Builder, DType, NodeId, Result, TensorType, args};

use super::samples::Dice;
use crate::Program;

#[derive(Clone, Copy)]
enum Product {
    Linear { input: &'static [usize] },
    Convolution { filter: [usize; 4], stride: usize, padding: usize, dilation: usize },
}

const IMAGE: [usize; 4] = [2, 6, 9, 7];
const OUTPUTS: usize = 13;
const PRODUCTS: [Product; 8] = [
    Product::Convolution { filter: [OUTPUTS, 6, 3, 3], stride: 1, padding: 1, dilation: 1 },
    Product::Convolution { filter: [OUTPUTS, 6, 1, 1], stride: 1, padding: 0, dilation: 1 },
    Product::Convolution { filter: [8, 6, 7, 7], stride: 2, padding: 3, dilation: 1 },
    Product::Convolution { filter: [6, 1, 3, 3], stride: 2, padding: 1, dilation: 1 },
    Product::Convolution { filter: [10, 3, 3, 2], stride: 1, padding: 2, dilation: 2 },
    Product::Linear { input: &[3, 37] },
    Product::Linear { input: &[1, 70] },
    Product::Linear { input: &[2, 5, 19] },
];
const ACTIVATIONS: [Option<&str>; 7] = [
    None,
    Some("aten.relu"),
    Some("aten.hardtanh"),
    Some("aten.hardswish"),
    Some("aten.silu"),
    Some("aten.gelu"),
    Some("aten.sigmoid"),
];

#[derive(Clone, Copy)]
struct Recipe {
    product: Product,
    has_norm: bool,
    has_residual: bool,
    activation: Option<&'static str>,
}

/// Each sequence of ops comes twice, with two of the products of its kind.
pub fn all() -> Vec<Program> {
    let mut dice = Dice::seeded_by(&["layers"]);
    let mut programs = Vec::new();
    for kind in [&PRODUCTS[..5], &PRODUCTS[5..]] {
        let mut products = kind.iter().copied().cycle();
        for activation in ACTIVATIONS {
            for (has_norm, has_residual) in [(false, false), (true, false), (false, true), (true, true)] {
                for product in products.by_ref().take(2) {
                    let program = Recipe { product, has_norm, has_residual, activation }.program(&mut dice);
                    programs.push(program.unwrap_or_else(|error| panic!("{error} in a sample layer")));
                }
            }
        }
    }
    programs
}

fn weight(builder: &mut Builder, dice: &mut Dice, name: &str, shape: &[usize]) -> Result<NodeId> {
    let range = if name == "variance" { 0.5..=2.0 } else { -0.75..=0.75 };
    Ok(builder.constant(name, dice.floats(DType::F32, shape, range)?))
}

impl Recipe {
    fn program(self, dice: &mut Dice) -> Result<Program> {
        let mut builder = Builder::new();
        let mut value = self.product.call(&mut builder, dice)?;
        let result = builder.node(value).tensor().cloned().unwrap_or_else(|| TensorType::new(DType::F32, [0; 0]));
        if self.has_norm {
            let channels = [result.shape[1].typical() as usize];
            let names = ["scale", "shift", "mean", "variance"];
            let [scale, shift, mean, variance] = names.map(|name| weight(&mut builder, dice, name, &channels));
            let norm = args![value, scale?, shift?, mean?, variance?, false, 0.1, 1e-5, false];
            value = builder.call("aten.batch_norm", norm)?;
        }
        if self.has_residual {
            let skipped = builder.input("skipped", result);
            let operands = dice.pick(&[[value, skipped], [skipped, value]]);
            value = builder.call("aten.add.Tensor", args![operands[0], operands[1]])?;
        }
        value = match self.activation {
            Some("aten.hardtanh") => builder.call("aten.hardtanh", args![value, 0.0, 6.0])?,
            Some(activation) => builder.call(activation, args![value])?,
            None => value,
        };
        Program::new(builder.finish(vec![value]))
    }
}

impl Product {
    fn call(self, builder: &mut Builder, dice: &mut Dice) -> Result<NodeId> {
        let (input, shape) = match self {
            Product::Linear { input } => (input, vec![OUTPUTS, input[input.len() - 1]]),
            Product::Convolution { filter, .. } => (&IMAGE[..], filter.to_vec()),
        };
        let x = builder.input("x", TensorType::new(DType::F32, input.to_vec()));
        let weights = weight(builder, dice, "weight", &shape)?;
        let has_bias = dice.pick(&[true, true, false]);
        let bias = has_bias.then(|| weight(builder, dice, "bias", &shape[..1])).transpose()?;
        let Product::Convolution { stride, padding, dilation, .. } = self else {
            return builder.call("aten.linear", args![x, weights, bias]);
        };
        let groups = input[1] / shape[1];
        builder.call("aten.conv2d.default", args![x, weights, bias, [stride; 2], [padding; 2], [dilation; 2], groups])
    }
}
