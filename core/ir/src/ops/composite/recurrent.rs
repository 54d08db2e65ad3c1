//! Recurrent layers. A fixed length is unrolled, so that any backend can take it, and any other is a loop.

use super::{CompositeCall, Table, Term};
use crate::args;

/// The next states from the input's and the hidden state's contributions to the gates. The first state is the output.
type Cell = for<'c> fn(Term<'c>, Term<'c>, &[Term<'c>]) -> Vec<Term<'c>>;

pub(super) fn register(table: &mut Table) {
    let tanh: Cell = |from_input, from_hidden, _| vec![(from_input + from_hidden).tanh()];
    let relu: Cell = |from_input, from_hidden, _| vec![(from_input + from_hidden).relu()];
    for (schema, cell) in [
        (
            "aten.lstm.input(Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor)",
            lstm as Cell,
        ),
        (
            "aten.gru.input(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor)",
            gru,
        ),
        (
            "aten.rnn_tanh.input(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor)",
            tanh,
        ),
        (
            "aten.rnn_relu.input(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor)",
            relu,
        ),
    ] {
        table.composite_many(schema, move |c| layers(c, cell));
    }
    table.composite_many(
        "aten.lstm_cell.default(Tensor input, Tensor[] hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None) -> (Tensor, Tensor)",
        |c| one_step(c, lstm),
    );
    for (schema, cell) in [
        (
            "aten.gru_cell.default(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None) -> Tensor",
            gru as Cell,
        ),
        (
            "aten.rnn_tanh_cell.default(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None) -> Tensor",
            tanh,
        ),
        (
            "aten.rnn_relu_cell.default(Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None) -> Tensor",
            relu,
        ),
    ] {
        table.composite(schema, move |c| one_step(c, cell)[0]);
    }
}

fn gates<const N: usize>(all: Term<'_>) -> [Term<'_>; N] {
    all.c.call_n("chunk", args![all, N, -1])
}

fn state<'c>(states: &[Term<'c>], position: usize, like: Term<'c>) -> Term<'c> {
    states.get(position).copied().unwrap_or_else(|| like.c.invalid("a hidden state is missing"))
}

fn lstm<'c>(from_input: Term<'c>, from_hidden: Term<'c>, states: &[Term<'c>]) -> Vec<Term<'c>> {
    let [input, forget, candidate, output] = gates(from_input + from_hidden);
    let memory = forget.sigmoid() * state(states, 1, input) + input.sigmoid() * candidate.tanh();
    vec![output.sigmoid() * memory.tanh(), memory]
}

fn gru<'c>(from_input: Term<'c>, from_hidden: Term<'c>, states: &[Term<'c>]) -> Vec<Term<'c>> {
    let [reset_i, update_i, new_i] = gates(from_input);
    let [reset_h, update_h, new_h] = gates(from_hidden);
    let candidate = (new_i + (reset_i + reset_h).sigmoid() * new_h).tanh();
    vec![(state(states, 0, candidate) - candidate) * (update_i + update_h).sigmoid() + candidate]
}

fn one_step(c: CompositeCall<'_>, cell: Cell) -> Vec<Term<'_>> {
    let states = c.tensors("hx");
    let from_input = c.input().apply("linear", args![c.arg("w_ih"), c.arg("b_ih")]);
    cell(from_input, state(&states, 0, from_input).apply("linear", args![c.arg("w_hh"), c.arg("b_hh")]), &states)
}

fn layers(c: CompositeCall<'_>, cell: Cell) -> Vec<Term<'_>> {
    if c.flag("train") && c.float("dropout") != 0.0 {
        return vec![c.unsupported("dropout in training mode, which is random,")];
    }
    let initial = c.tensors("hx");
    let parameters = c.tensors("params");
    let directions = 1 + usize::from(c.flag("bidirectional"));
    let runs = c.count(&c.size("num_layers"), "a number of layers") as usize * directions;
    let each = parameters.len() / runs.max(1);
    let least = if c.flag("has_biases") { 4 } else { 2 };
    if !c.require(runs > 0 && each >= least && each * runs == parameters.len(), "the parameters do not fit the layers")
    {
        return Vec::new();
    }
    let time = i64::from(c.flag("batch_first"));
    let mut x = c.input();
    let mut finals = vec![Vec::new(); initial.len()];
    for (layer, parameters) in parameters.chunks(each * directions).enumerate() {
        let mut outputs = Vec::new();
        for (direction, parameters) in parameters.chunks(each).enumerate() {
            let mut states = initial.iter().map(|all| all.select(0, layer * directions + direction)).collect();
            outputs.push(sweep(x, time, direction == 1, parameters, &mut states, cell));
            finals.iter_mut().zip(states).for_each(|(all, state)| all.push(state));
        }
        x = c.cat(outputs, -1);
    }
    [x].into_iter().chain(finals.into_iter().map(|states| c.stack(states, 0))).collect()
}

/// `parameters` holds the two weights, then the two biases if any, then the projection if any.
fn sweep<'c>(
    x: Term<'c>,
    time: i64,
    backward: bool,
    parameters: &[Term<'c>],
    states: &mut Vec<Term<'c>>,
    cell: Cell,
) -> Term<'c> {
    let c = x.c;
    let linear = |x: Term<'c>, which: usize| {
        x.apply(
            "linear",
            args![parameters[which], parameters.get(which + 2).filter(|_| parameters.len() >= 4).copied()],
        )
    };
    let from_inputs = linear(x, 0);
    if x.size(time).as_const().is_none() {
        return in_loop(from_inputs.move_axis(time, 0), backward, parameters, states).move_axis(0, time);
    }
    let length = c.count(&x.size(time), "a sequence length");
    let mut outputs = Vec::new();
    for step in (0..length).map(|step| if backward { length - 1 - step } else { step }) {
        *states = cell(from_inputs.select(time, step), linear(state(states, 0, x), 1), states);
        if parameters.len() % 2 == 1 {
            states[0] = states[0].apply("linear", args![parameters[parameters.len() - 1]]);
        }
        outputs.push(states[0]);
    }
    if backward {
        outputs.reverse();
    }
    c.stack(outputs, time)
}

/// `from_inputs` has time first.
fn in_loop<'c>(from_inputs: Term<'c>, backward: bool, parameters: &[Term<'c>], states: &mut [Term<'c>]) -> Term<'c> {
    let c = from_inputs.c;
    let cell = c.op().stem().trim_start_matches("rnn_");
    let bias = parameters.get(3).copied();
    let projection = parameters.last().filter(|_| parameters.len() % 2 == 1).copied();
    let initial = c.cat(states.to_vec(), 1);
    let all = from_inputs.apply("depute.recurrence", args![initial, parameters[1], bias, projection, cell, backward]);
    let hidden = parameters[1].size(1);
    let last = all.select(0, if backward { 0 } else { -1 });
    for (state, (start, end)) in states.iter_mut().zip([(0.into(), hidden.clone()), (hidden.clone(), all.size(2))]) {
        *state = last.slice(1, start, end);
    }
    all.slice(2, 0, hidden)
}
