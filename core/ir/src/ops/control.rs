use super::meaning::Meaning;
use super::table::Table;
use super::{Args, FreshSizes};
use crate::error::{ensure, invalid};
use crate::{Dim, Graph, Result, TensorType, Val};

/// How a control-flow op runs its bodies. Each op's last argument, `operands`, is passed to them unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Control {
    /// Runs `true_fn` or `false_fn`, as the one-element tensor `pred` says.
    Cond,
    /// Replaces `carried` by what `body_fn` gives for as long as `cond_fn` gives true.
    While,
    /// Runs `body_fn` on `carried` and one row of each of `xs`. Its first results are carried on, and the rest are
    /// stacked. A map is a scan that carries nothing.
    Scan,
    /// Runs `subgraph` once. It is a piece of a program that was split, and its `identifier` starts with `submod_`.
    Call,
}

pub(super) fn register(table: &mut Table) {
    for (schema, control) in [
        ("cond(Tensor pred, Graph true_fn, Graph false_fn, Tensor[] operands)", Control::Cond),
        ("while_loop(Graph cond_fn, Graph body_fn, Tensor[] carried, Tensor[] operands)", Control::While),
        ("scan(Graph body_fn, Tensor[] carried, Tensor[] xs, Tensor[] operands)", Control::Scan),
        ("map_impl(Graph body_fn, Tensor[] xs, Tensor[] operands)", Control::Scan),
        ("invoke_subgraph(Graph subgraph, str identifier, Tensor[] operands)", Control::Call),
    ] {
        table.add(&format!("higher_order.{schema} -> Tensor[]"), Meaning::Control(control));
    }
}

impl Control {
    pub(super) fn infer(self, args: &Args<'_>, fresh: &mut FreshSizes) -> Result<Val> {
        let owned = |name| Ok::<_, crate::Error>(args.tensors(name)?.into_iter().cloned().collect::<Vec<_>>());
        let carried = owned("carried")?;
        let operands = owned("operands")?;
        let results = match self {
            Control::Cond => {
                ensure!(args.tensor("pred")?.numel().may_equal(&1.into()), "the predicate must have one element");
                let then = args.body("true_fn")?;
                let otherwise = args.body("false_fn")?;
                let mut results = merge(&results_of(then, &operands)?, &results_of(otherwise, &operands)?)?;
                results
                    .iter_mut()
                    .map(|(dtype, shape)| {
                        let outer = |size: Option<Dim>| size.filter(|size| !is_local(size, then));
                        TensorType::new(
                            *dtype,
                            shape.drain(..).map(|size| outer(size).unwrap_or_else(|| fresh.take(0))),
                        )
                    })
                    .collect()
            }
            Control::While => {
                let inputs = [carried.as_slice(), &operands].concat();
                let condition = results_of(args.body("cond_fn")?, &inputs)?;
                ensure!(matches!(&condition[..], [only] if only.numel() == 1), "the condition must have one element");
                ensure!(
                    alike(&results_of(args.body("body_fn")?, &inputs)?, &carried),
                    "the body changes what it carries"
                );
                carried
            }
            Control::Call => results_of(args.body("subgraph")?, &operands)?,
            Control::Scan => scan(args.body("body_fn")?, carried, &owned("xs")?, &operands)?,
        };
        Ok(Val::Tuple(results.into()))
    }
}

fn scan(body: &Graph, carried: Vec<TensorType>, xs: &[TensorType], operands: &[TensorType]) -> Result<Vec<TensorType>> {
    let length =
        xs.first().and_then(|first| first.shape.first()).ok_or_else(|| invalid!("there are no rows to scan"))?;
    ensure!(
        xs.iter().all(|x| x.shape.first().is_some_and(|rows| rows.may_equal(length))),
        "the inputs differ in length"
    );
    let rows: Vec<_> = xs.iter().map(|x| TensorType::new(x.dtype, &x.shape[1..])).collect();
    let results = results_of(body, &[carried.as_slice(), &rows, operands].concat())?;
    let (next, stacked) = results.split_at(carried.len().min(results.len()));
    ensure!(alike(next, &carried), "the body changes what it carries");
    ensure!(
        !stacked.iter().flat_map(|row| row.shape.iter()).any(|size| is_local(size, body)),
        "rows may differ in size"
    );
    let stacked = stacked.iter().map(|row| TensorType::new(row.dtype, [length].into_iter().chain(row.shape.iter())));
    Ok(carried.into_iter().chain(stacked).collect())
}

fn alike(a: &[TensorType], b: &[TensorType]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.may_equal(b))
}

/// Whether a size uses a symbol that exists only inside `body`.
fn is_local(size: &Dim, body: &Graph) -> bool {
    let mut local = false;
    size.for_each_symbol(&mut |symbol| local |= !body.free_symbols().contains(symbol));
    local
}

fn results_of(body: &Graph, given: &[TensorType]) -> Result<Vec<TensorType>> {
    let taken: Option<Vec<_>> = body.inputs().map(|input| input.tensor().cloned()).collect();
    ensure!(taken.is_some_and(|taken| alike(&taken, given)), "a body does not take what it is passed");

    let result = |id: &crate::NodeId| body.nodes.get(id.index()).and_then(|node| node.val.as_tensor().cloned());
    body.outputs().iter().map(result).collect::<Option<_>>().ok_or_else(|| invalid!("a body must return tensors"))
}

/// The results of two branches, with `None` for each size on which they differ.
#[allow(clippy::type_complexity, reason = "used once")]
fn merge(then: &[TensorType], otherwise: &[TensorType]) -> Result<Vec<(crate::DType, Vec<Option<Dim>>)>> {
    let outline = |tensor: &TensorType| (tensor.dtype, tensor.rank());
    ensure!(then.iter().map(outline).eq(otherwise.iter().map(outline)), "the branches give different types");
    let shared = |(a, b): (&Dim, &Dim)| (a == b).then(|| a.clone());
    Ok(then
        .iter()
        .zip(otherwise)
        .map(|(a, b)| (a.dtype, a.shape.iter().zip(b.shape.iter()).map(shared).collect()))
        .collect())
}
