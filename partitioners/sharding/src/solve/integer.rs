//! The problem as an integer program, for microlp.

use microlp::{ComparisonOp, OptimizationDirection, Variable};

use super::eliminate::restricted;
use super::{Domains, Problem};

/// Beyond these, branch and bound may take more than a moment.
const MOST_COLUMNS: usize = 900;
const MOST_WEIGHTS: usize = 24;

/// The best values within the domains and the budget. `None` if there are none, or if it is too large to try.
pub fn solve(problem: &Problem, domains: &Domains) -> Option<Vec<usize>> {
    let factors: Vec<_> = problem.factors.iter().map(|factor| restricted(problem, factor, domains)).collect();
    let open = || problem.variables.iter().zip(domains).filter(|(_, domain)| domain.len() > 1);
    let pairs = factors
        .iter()
        .filter(|factor| factor.scope.len() == 2)
        .flat_map(|factor| &factor.costs)
        .filter(|cost| cost.is_finite());
    if pairs.count() + open().map(|(_, domain)| domain.len()).sum::<usize>() > MOST_COLUMNS
        || open().filter(|(own, _)| own.memory[0] > 0.0).count() > MOST_WEIGHTS
    {
        return None;
    }
    let mut costs: Vec<Vec<f64>> = problem
        .variables
        .iter()
        .zip(domains)
        .map(|(own, domain)| domain.iter().map(|value| own.seconds[*value]).collect())
        .collect();
    for factor in factors.iter().filter(|factor| factor.scope.len() == 1) {
        costs[factor.scope[0]].iter_mut().zip(&factor.costs).for_each(|(own, more)| *own += more);
    }
    // The solver's tolerances are absolute, so costs and memory are brought to about a thousand.
    let unit = problem.seconds(&problem.leanest()).max(1e-12) / 1e3;
    let mut program = microlp::Problem::new(OptimizationDirection::Minimize);
    let mut memory = Vec::new();
    let mut room = problem.budget;
    let mut chosen: Vec<Vec<Option<Variable>>> = Vec::new();
    for ((own, domain), costs) in problem.variables.iter().zip(domains).zip(costs) {
        let flags: Vec<_> = costs
            .iter()
            .map(|cost| (domain.len() > 1 && cost.is_finite()).then(|| program.add_binary_var(cost / unit)))
            .collect();
        if domain.len() == 1 {
            room -= own.memory[domain[0]];
        } else {
            program.add_constraint(flags.iter().flatten().map(|flag| (*flag, 1.0)), ComparisonOp::Eq, 1.0);
            memory.extend(
                flags
                    .iter()
                    .zip(domain)
                    .filter_map(|(flag, value)| Some(((*flag)?, own.memory[*value] * 1e3 / problem.budget.max(1.0)))),
            );
        }
        chosen.push(flags);
    }
    memory.retain(|(_, bytes)| *bytes > 0.0);
    program.add_constraint(memory, ComparisonOp::Le, room * 1e3 / problem.budget.max(1.0));
    for factor in factors.iter().filter(|factor| factor.scope.len() == 2) {
        // A pair of values is taken exactly as often as each of the two is.
        let rows = &chosen[factor.scope[0]];
        let columns = &chosen[factor.scope[1]];
        let mut sums: Vec<Vec<(Variable, f64)>> =
            rows.iter().chain(columns).map(|flag| flag.iter().map(|flag| (*flag, -1.0)).collect()).collect();
        for (at, cost) in factor.costs.iter().enumerate().filter(|(_, cost)| cost.is_finite()) {
            let pair = program.add_var(cost / unit, (0.0, 1.0));
            [at / columns.len(), rows.len() + at % columns.len()]
                .into_iter()
                .for_each(|sum| sums[sum].push((pair, 1.0)));
        }
        sums.into_iter()
            .filter(|sum| !sum.is_empty())
            .for_each(|sum| _ = program.add_constraint(sum, ComparisonOp::Eq, 0.0));
    }
    let outcome = program.solve().inspect_err(|error| log::debug!("the integer program: {error}")).ok()?;
    let solution = outcome.solution().filter(|_| outcome.is_optimal())?;
    let value = |(flags, domain): (&Vec<Option<Variable>>, &Vec<usize>)| {
        domain[flags.iter().position(|flag| flag.is_some_and(|flag| solution.var_value(flag) > 0.5)).unwrap_or(0)]
    };
    Some(chosen.iter().zip(domains).map(value).collect())
}
