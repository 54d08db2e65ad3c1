//! A recurrent layer's loop over time, for a length that varies from call to call.

use super::{Args, Kernel, Table, kernel};
use crate::error::{ensure, invalid};
use crate::{Dim, Result, TensorRef, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table.contraction(
        "depute.recurrence.default(Tensor from_inputs, Tensor initial, Tensor weight, Tensor? bias, Tensor? projection, str cell, bool backward) -> Tensor",
        shape,
        |args| Ok(args.tensor("weight")?.shape.first().cloned().unwrap_or(1.into())),
        run,
    );
}

/// How a step makes the next state from the input's and the hidden state's contributions to its gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Cell {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

impl Cell {
    fn of(args: &Args<'_>) -> Result<Cell> {
        Cell::named(args.string("cell").unwrap_or_default())
    }

    /// The one of this name.
    pub fn named(name: &str) -> Result<Cell> {
        match name {
            "lstm" => Ok(Cell::Lstm),
            "gru" => Ok(Cell::Gru),
            "tanh" => Ok(Cell::Tanh),
            "relu" => Ok(Cell::Relu),
            _ => Err(invalid!("there is no cell `{name}`")),
        }
    }

    /// How many gates each unit has.
    pub fn gates(self) -> usize {
        match self {
            Cell::Lstm => 4,
            Cell::Gru => 3,
            Cell::Tanh | Cell::Relu => 1,
        }
    }
}

/// `from_inputs` is `[time, batch, gates]`, and the result has the state after each step. A state is the hidden state,
/// and in an LSTM then the memory.
fn shape(args: &Args<'_>) -> Result<Val> {
    let [from_inputs, initial, weight] = [args.tensor("from_inputs")?, args.tensor("initial")?, args.tensor("weight")?];
    let ([time, batch, gates], [_, hidden]) = (&from_inputs.shape[..], &weight.shape[..]) else {
        return Err(invalid!("{from_inputs} and {weight} make no recurrence"));
    };
    let cell = Cell::of(args)?;
    let units = gates.floor_div(cell.gates());
    let state = if cell == Cell::Lstm { hidden + &units } else { hidden.clone() };
    let is = |name: &str, shape: &[&Dim]| {
        !args.has(name)
            || args.tensor(name).is_ok_and(|own| own.may_equal(&TensorType::new(weight.dtype, shape.iter().copied())))
    };
    let fits = is("initial", &[batch, &state])
        && is("weight", &[&(&units * cell.gates()), hidden])
        && is("from_inputs", &[time, batch, &weight.shape[0]])
        && is("bias", &[gates])
        && is("projection", &[hidden, &units])
        && if args.has("projection") { cell == Cell::Lstm } else { hidden.may_equal(&units) };
    ensure!(fits && weight.dtype.is_float(), "{from_inputs}, {initial} and {weight} make no recurrence");
    Ok(TensorType::new(weight.dtype, [time, batch, &state]).into())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The product of one row of a matrix and a vector.
fn dot(matrix: TensorRef<'_>, row: usize, vector: &[f64]) -> f64 {
    vector.iter().zip(row * vector.len()..).map(|(factor, at)| factor * matrix.get::<f64>(at)).sum()
}

fn run(args: &Args<'_>) -> Result<Kernel> {
    let cell = Cell::of(args)?;
    let is_backward = args.flag("backward")?;
    let [bias, projection] = ["bias", "projection"].map(|name| args.operand(name).ok().map(|id| id.index()));
    let [gates, hidden] = args.shape("weight")?[..] else { return Err(invalid!("the weight is no matrix")) };
    let units = gates / cell.gates();
    let mut state = vec![0.0; args.shape("initial")?[1]];
    let mut from_hidden = vec![0.0; gates];
    let mut made = vec![0.0; units];
    kernel(move |inputs, outputs| {
        let [length, batch] = [inputs[0].shape[0], inputs[0].shape[1]];
        let width = state.len();
        for sequence in 0..batch {
            state.iter_mut().zip(sequence * width..).for_each(|(value, at)| *value = inputs[1].get(at));
            for time in (0..length).map(|step| if is_backward { length - 1 - step } else { step }) {
                let row = time * batch + sequence;
                for (gate, sum) in from_hidden.iter_mut().enumerate() {
                    *sum = dot(inputs[2], gate, &state[..hidden]) + bias.map_or(0.0, |bias| inputs[bias].get(gate));
                }
                for (unit, output) in made.iter_mut().enumerate() {
                    let of_input = |gate: usize| inputs[0].get::<f64>(row * gates + gate * units + unit);
                    let total = |gate: usize| of_input(gate) + from_hidden[gate * units + unit];
                    *output = match cell {
                        Cell::Lstm => {
                            let memory = &mut state[hidden + unit];
                            *memory = sigmoid(total(1)) * *memory + sigmoid(total(0)) * total(2).tanh();
                            sigmoid(total(3)) * memory.tanh()
                        }
                        Cell::Gru => {
                            let candidate = (of_input(2) + sigmoid(total(0)) * from_hidden[2 * units + unit]).tanh();
                            (state[unit] - candidate) * sigmoid(total(1)) + candidate
                        }
                        Cell::Tanh => total(0).tanh(),
                        Cell::Relu => total(0).clamp(0.0, f64::INFINITY),
                    };
                }
                for (at, value) in state[..hidden].iter_mut().enumerate() {
                    *value = projection.map_or_else(|| made[at], |projection| dot(inputs[projection], at, &made));
                }
                state.iter().zip(row * width..).for_each(|(value, at)| outputs[0].set(at, *value));
            }
        }
        Ok(())
    })
}
