//! Finds the methods that take tokens, and calls them.

use depute_ir::{DType, Dim, NodeKind, NodeView, Program, Sizes, Tensor, TensorRef};
use depute_runtime::{Package, Session};

use crate::{Error, Result};

/// A longer prompt goes in pieces, which bounds the memory of its activations and logits.
const MOST_TOKENS_IN_A_CALL: usize = 512;

/// What an input of a method is given.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Tokens,
    /// The position of each token.
    Positions,
    /// That of the first.
    Start,
}

struct TokenInput {
    role: Role,
    dtype: DType,
    rank: usize,
}

pub(super) struct TokenMethod {
    name: String,
    program: Program,
    inputs: Vec<TokenInput>,
    /// How many tokens it takes.
    length: Dim,
}

impl TokenMethod {
    /// Those that `names` lists, or with no names all that fit.
    pub fn all_of(package: &Package, names: &[String]) -> Result<Vec<TokenMethod>> {
        let unfit = |name: &str, why: String| Error::Usage(format!("`{name}` cannot generate: {why}"));
        let named = |name: &String| TokenMethod::new(name, package.method(name)?).map_err(|why| unfit(name, why));
        if !names.is_empty() {
            return names.iter().map(named).collect();
        }
        let fitting = package.methods().filter_map(|(name, program)| TokenMethod::new(name, program).ok());
        let fitting: Vec<TokenMethod> = fitting.collect();
        if fitting.is_empty() {
            named(&package.default_method().0.to_owned()).map(|lone| vec![lone])
        } else {
            Ok(fitting)
        }
    }

    fn new(name: &str, program: &Program) -> Result<TokenMethod, String> {
        let graph = program.graph();
        let takes_tokens =
            |input: &NodeView<'_>| input.tensor().is_some_and(|tensor| tensor.rank() == 2) && !names_positions(*input);
        let tokens = graph.inputs().find(takes_tokens).ok_or("it takes no tokens as [1, length]")?;
        let length = tokens.tensor().map_or(Dim::from(1), |tensor| tensor.shape[1].clone());
        let inputs = graph.inputs().map(|input| TokenInput::of(input, input.id() == tokens.id(), &length));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;

        let logits = graph.outputs().first().and_then(|id| graph.node(*id).tensor());
        if !logits.is_some_and(|logits| logits.dtype.is_float() && logits.rank() > 0) {
            return Err("its first output is no logits".into());
        }
        if !graph.nodes().any(|node| matches!(node.kind, NodeKind::State(_))) {
            return Err("it keeps no cache; export it with a static one, whose tensors are buffers".into());
        }
        Ok(TokenMethod { name: name.to_owned(), program: program.clone(), inputs, length })
    }

    pub fn takes_positions(&self) -> bool {
        self.inputs.iter().any(|input| input.role != Role::Tokens)
    }

    /// The method that takes the most of `count` tokens at once, and how many that is. Among equals it is one of a
    /// fixed length, which was exported for just that.
    pub fn best_for(methods: &[TokenMethod], count: usize) -> Result<(&TokenMethod, usize)> {
        let offers = methods.iter().rev().filter_map(|method| Some((method, method.most_of(count)?)));
        let best = offers.max_by_key(|(method, taken)| (*taken, method.length.as_const().is_some()));
        best.ok_or_else(|| {
            Error::Usage(format!("no method was exported for a length of {count}, or for a shorter one"))
        })
    }

    fn most_of(&self, count: usize) -> Option<usize> {
        if let Some(fixed) = self.length.as_const() {
            return usize::try_from(fixed).ok().filter(|fixed| (1..=count).contains(fixed));
        }
        let symbol = self.length.as_symbol()?;
        let mut sizes = Sizes::new();
        let guards = &self.program.interface().guards;
        (1..=count.min(MOST_TOKENS_IN_A_CALL)).rev().find(|length| {
            sizes.bind(symbol, *length as i64);
            let is_broken = |condition| sizes.eval(condition).is_ok_and(|holds| holds == 0);
            symbol.range().contains(&(*length as i64)) && !guards.iter().any(|guard| is_broken(&guard.condition))
        })
    }

    /// Leaves the logits of the last token in `logits`.
    pub fn call(&self, session: &mut Session, tokens: &[i64], position: usize, logits: &mut Vec<f32>) -> Result<()> {
        let inputs = self.inputs.iter().map(|input| input.value(tokens, position as i64));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let inputs = inputs.iter().map(Tensor::as_ref).collect::<Result<Vec<_>, _>>()?;
        let outputs = session.run_method(&self.name, &inputs);
        let outputs = outputs.map_err(|error| self.explain(error, position + tokens.len()))?;
        logits.clear();
        outputs.iter().take(1).for_each(|all| copy_last_row(all, logits));
        Ok(())
    }

    /// A cache that slides never fills, so it is only a failure that shows the limit to be one.
    fn explain(&self, error: depute_runtime::Error, needed: usize) -> Error {
        use depute_runtime::Error::{Plugin, Program};

        match self.capacity() {
            Some(capacity) if needed > capacity && matches!(error, Program(_) | Plugin { .. }) => {
                Error::CacheFull { capacity, needed }
            }
            _ => error.into(),
        }
    }

    /// The longest dim of the largest piece of state, apart from its last, which runs along a head.
    fn capacity(&self) -> Option<usize> {
        let state = self.program.graph().nodes().filter_map(|node| match &node.node().kind {
            NodeKind::State(weight) => Some(&weight.tensor),
            _ => None,
        });
        let (_, leading) = state.max_by_key(|tensor| tensor.layout().numel())?.shape().split_last()?;
        leading.iter().copied().max()
    }
}

fn names_positions(input: NodeView<'_>) -> bool {
    input.name.contains("pos")
}

fn copy_last_row(logits: TensorRef<'_>, row: &mut Vec<f32>) {
    let length = logits.shape.last().map_or(0, |length| logits.numel().min(*length));
    let start = logits.numel() - length;
    match logits.dtype {
        DType::F32 => row.extend(logits.bytes.as_chunks().0[start..].iter().map(|bytes| f32::from_le_bytes(*bytes))),
        _ => row.extend((start..logits.numel()).map(|position| logits.get::<f64>(position) as f32)),
    }
}

impl TokenInput {
    fn of(input: NodeView<'_>, is_tokens: bool, length: &Dim) -> Result<TokenInput, String> {
        let (dtype, shape) = input.tensor().map_or((DType::I64, &[][..]), |tensor| (tensor.dtype, &tensor.shape));
        let role = match shape {
            _ if !matches!(dtype, DType::I64 | DType::I32) => None,
            [_, _] if is_tokens => Some(Role::Tokens),
            [own] if own == length => Some(Role::Positions),
            [_, own] if own == length && names_positions(input) => Some(Role::Positions),
            [] => Some(Role::Start),
            [one] if *one == 1 => Some(Role::Start),
            _ => None,
        };
        let role = role.ok_or_else(|| format!("its input `{}` is neither tokens nor their positions", input.name))?;
        Ok(TokenInput { role, dtype, rank: shape.len() })
    }

    fn value(&self, tokens: &[i64], position: i64) -> depute_ir::Result<Tensor> {
        let values: Vec<i64> = match self.role {
            Role::Tokens => tokens.to_vec(),
            Role::Positions => (position..).take(tokens.len()).collect(),
            Role::Start => vec![position],
        };
        Tensor::from_values(self.dtype, &[1, values.len()][2 - self.rank..], &values)
    }
}
