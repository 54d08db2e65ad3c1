//! Variable elimination, which is exact and takes time exponential only in the graph's treewidth. Where a table would
//! grow too large its factors are eliminated in several groups ("mini-buckets"), which still gives a lower bound.

use std::collections::BTreeSet;

use super::{Domains, Factor, Problem};

/// The most combinations that one group of factors is summed over. It falls for large graphs, so that a tangled one
/// still takes bounded time and memory.
fn most_combinations(sizes: &[usize]) -> f64 {
    (1e8 / sizes.len() as f64).min(2e5)
}

/// Values, and a bound under the least cost with memory at `price`. They are the best if they cost just that.
pub fn eliminate(problem: &Problem, domains: &Domains, price: f64) -> (Vec<usize>, f64) {
    let sizes: Vec<usize> = domains.iter().map(Vec::len).collect();
    let own = problem.variables.iter().zip(domains).zip(0..).map(|((variable, domain), at)| Factor {
        scope: vec![at],
        costs: domain.iter().map(|value| variable.seconds[*value] + price * variable.memory[*value]).collect(),
    });
    let factors: Vec<Factor> =
        own.chain(problem.factors.iter().map(|factor| restricted(problem, factor, domains))).collect();
    let order = order(&factors, &sizes);
    let mut turn_of = vec![0; sizes.len()];
    order.iter().enumerate().for_each(|(turn, variable)| turn_of[*variable] = turn);

    let mut buckets = vec![Vec::new(); sizes.len()];
    let mut bound = 0.0;
    let mut file =
        |buckets: &mut Vec<Vec<Factor>>, factor: Factor| match factor.scope.iter().map(|own| turn_of[*own]).min() {
            Some(turn) => buckets[turn].push(factor),
            None => bound += factor.costs[0],
        };
    factors.into_iter().for_each(|factor| file(&mut buckets, factor));
    for (turn, variable) in order.iter().enumerate() {
        let messages: Vec<Factor> =
            groups(&buckets[turn], &sizes).into_iter().map(|group| minimized(&group, *variable, &sizes)).collect();
        messages.into_iter().for_each(|message| file(&mut buckets, message));
    }
    let mut picks = vec![0; sizes.len()];
    for (bucket, variable) in buckets.iter().zip(order).rev() {
        let mut cost = |pick| {
            picks[variable] = pick;
            bucket
                .iter()
                .map(|factor| factor.costs[factor.scope.iter().fold(0, |at, own| at * sizes[*own] + picks[*own])])
                .sum::<f64>()
        };
        picks[variable] = (0..sizes[variable])
            .map(|pick| (pick, cost(pick)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .map_or(0, |best| best.0);
    }
    (picks.into_iter().zip(domains).map(|(pick, domain)| domain[pick]).collect(), bound)
}

/// The factor over positions in the domains. A variable with one value left drops out of its scope.
pub fn restricted(problem: &Problem, factor: &Factor, domains: &Domains) -> Factor {
    let positions = factor.scope.iter().fold(vec![0], |so_far: Vec<usize>, own| {
        so_far
            .iter()
            .flat_map(|at| domains[*own].iter().map(move |value| at * problem.variables[*own].picks.len() + value))
            .collect()
    });
    let scope = factor.scope.iter().copied().filter(|own| domains[*own].len() > 1).collect();
    Factor { scope, costs: positions.into_iter().map(|at| factor.costs[at]).collect() }
}

fn combinations<'a>(variables: impl IntoIterator<Item = &'a usize>, sizes: &[usize]) -> f64 {
    variables.into_iter().map(|own| sizes[*own] as f64).product()
}

/// Next comes the variable that leaves the smallest table.
fn order(factors: &[Factor], sizes: &[usize]) -> Vec<usize> {
    let mut neighbours = vec![BTreeSet::new(); sizes.len()];
    let join = |neighbours: &mut [BTreeSet<usize>], scope: &[usize]| {
        scope.iter().for_each(|own| neighbours[*own].extend(scope.iter().filter(|other| *other != own)))
    };
    factors.iter().for_each(|factor| join(&mut neighbours, &factor.scope));
    // The bits of positive floats sort as the floats do.
    let key = |neighbours: &[BTreeSet<usize>], own: usize| (combinations(&neighbours[own], sizes).to_bits(), own);
    let mut waiting: BTreeSet<_> = (0..sizes.len()).map(|own| key(&neighbours, own)).collect();
    let mut order = Vec::new();
    while let Some((_, variable)) = waiting.pop_first() {
        let around = Vec::from_iter(std::mem::take(&mut neighbours[variable]));
        for own in &around {
            waiting.remove(&key(&neighbours, *own));
            neighbours[*own].remove(&variable);
        }
        // A table that is too large is made in groups, which do not join all its variables.
        if combinations(&around, sizes) <= most_combinations(sizes) {
            join(&mut neighbours, &around);
        }
        waiting.extend(around.iter().map(|own| key(&neighbours, *own)));
        order.push(variable);
    }
    order
}

fn groups<'a>(bucket: &'a [Factor], sizes: &[usize]) -> Vec<Vec<&'a Factor>> {
    let mut factors = Vec::from_iter(bucket);
    let mut groups = Vec::<(BTreeSet<usize>, Vec<&Factor>)>::new();
    factors.sort_by_key(|factor| std::cmp::Reverse(factor.costs.len()));
    for factor in factors {
        let fits = |scope: &BTreeSet<usize>| {
            let new = combinations(factor.scope.iter().filter(|own| !scope.contains(own)), sizes);
            new == 1.0 || new * combinations(scope, sizes) <= most_combinations(sizes)
        };
        let position = groups.iter().position(|(scope, _)| fits(scope)).unwrap_or(groups.len());
        groups.resize_with(groups.len().max(position + 1), Default::default);
        groups[position].0.extend(&factor.scope);
        groups[position].1.push(factor);
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// The least sum of some factors over `variable`, for each combination of their other variables.
fn minimized(group: &[&Factor], variable: usize, sizes: &[usize]) -> Factor {
    let scope = Vec::from_iter(
        group.iter().flat_map(|factor| &factor.scope).copied().filter(|own| *own != variable).collect::<BTreeSet<_>>(),
    );
    let stride = |factor: &Factor, own: usize| {
        factor
            .scope
            .iter()
            .position(|other| *other == own)
            .map_or(0, |at| combinations(&factor.scope[at + 1..], sizes) as usize)
    };
    let mut sums = vec![0.0; combinations(&scope, sizes) as usize * sizes[variable]];
    for factor in group {
        let starts = scope.iter().fold(vec![0], |so_far: Vec<usize>, own| {
            let step = stride(factor, *own);
            so_far.iter().flat_map(|at| (0..sizes[*own]).map(move |pick| at + pick * step)).collect()
        });
        let step = stride(factor, variable).max(1);
        for (row, start) in sums.chunks_exact_mut(sizes[variable]).zip(starts) {
            row.iter_mut().zip(factor.costs[start..].iter().step_by(step)).for_each(|(sum, cost)| *sum += cost);
        }
    }
    Factor {
        scope,
        costs: sums
            .chunks_exact(sizes[variable])
            .map(|row| row.iter().copied().fold(f64::INFINITY, f64::min))
            .collect(),
    }
}
