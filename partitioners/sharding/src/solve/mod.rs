//! Picks a value for each variable, so that the sum of costs is least and the sum of memory within a budget.
//!
//! Variable elimination solves it for any price of memory, and a search finds the price at which the budget holds.
//! That gives plans and a lower bound. An integer program then closes the gap where it is small enough, and otherwise
//! only spends what is left of the budget.

mod eliminate;
mod integer;

use eliminate::eliminate;

#[derive(Clone)]
pub struct Variable {
    /// For each value: what it picks along each mesh dim, its cost and its memory.
    pub picks: Vec<[usize; 3]>,
    pub seconds: Vec<f64>,
    pub memory: Vec<f64>,
}

impl Variable {
    pub fn new(picks: Vec<[usize; 3]>) -> Variable {
        Variable { seconds: vec![0.0; picks.len()], memory: vec![0.0; picks.len()], picks }
    }
}

/// A cost for each combination of some variables' values, in row-major order.
#[derive(Clone)]
pub struct Factor {
    pub scope: Vec<usize>,
    pub costs: Vec<f64>,
}

/// Giving every variable its first value has a finite cost.
#[derive(Clone, Default)]
pub struct Problem {
    pub variables: Vec<Variable>,
    pub factors: Vec<Factor>,
    pub budget: f64,
}

pub struct Solution {
    pub values: Vec<usize>,
    pub seconds: f64,
    /// No values within the budget cost less.
    pub lower_bound: f64,
}

/// The values that each variable is kept to.
type Domains = Vec<Vec<usize>>;

impl Problem {
    pub fn seconds(&self, values: &[usize]) -> f64 {
        let position = |factor: &Factor| {
            factor.scope.iter().fold(0, |at, own| at * self.variables[*own].picks.len() + values[*own])
        };
        let own = self.variables.iter().zip(values).map(|(variable, value)| variable.seconds[*value]);
        own.chain(self.factors.iter().map(|factor| factor.costs[position(factor)])).fold(0.0, |sum, cost| sum + cost)
    }

    pub fn memory(&self, values: &[usize]) -> f64 {
        self.variables.iter().zip(values).fold(0.0, |sum, (variable, value)| sum + variable.memory[*value])
    }

    pub fn least_memory(&self) -> f64 {
        self.memory(&self.leanest())
    }

    fn leanest(&self) -> Vec<usize> {
        let least = |own: &Variable| {
            (0..own.memory.len()).min_by(|a, b| own.memory[*a].total_cmp(&own.memory[*b])).unwrap_or(0)
        };
        self.variables.iter().map(least).collect()
    }

    fn domains(&self, allows: impl Fn(usize, usize) -> bool) -> Domains {
        self.variables
            .iter()
            .enumerate()
            .map(|(at, own)| (0..own.picks.len()).filter(|value| allows(at, *value)).collect())
            .collect()
    }

    /// Improves `values` at a price of memory, solving for one mesh dim at a time with the others as they are.
    fn descend(&self, mut values: Vec<usize>, price: f64) -> Vec<usize> {
        let cost = |values: &[usize]| self.seconds(values) + price * self.memory(values);
        let dims: Vec<usize> = (0..3)
            .filter(|dim| {
                self.variables.iter().any(|own| own.picks.iter().any(|picks| picks[*dim] != own.picks[0][*dim]))
            })
            .collect();
        let mut unchanged = 0;
        for dim in dims.iter().cycle().take(4 * dims.len()) {
            let agrees = |at: usize, value: usize| {
                (0..3).all(|other| {
                    other == *dim
                        || self.variables[at].picks[value][other] == self.variables[at].picks[values[at]][other]
                })
            };
            let found = eliminate(self, &self.domains(agrees), price).0;
            (values, unchanged) =
                if cost(&found) < cost(&values) * (1.0 - 1e-9) { (found, 1) } else { (values, unchanged + 1) };
            if unchanged == dims.len() {
                break;
            }
        }
        values
    }
}

/// The problem must have values within its budget.
pub fn solve(problem: &Problem) -> Solution {
    let everything = problem.domains(|_, _| true);
    let leanest = problem.leanest();
    let mut best = Solution { seconds: problem.seconds(&leanest), values: leanest.clone(), lower_bound: 0.0 };
    let offer = |best: &mut Solution, values: &[usize]| {
        if problem.memory(values) <= problem.budget && problem.seconds(values) < best.seconds {
            best.seconds = problem.seconds(values);
            best.values = values.to_vec();
        }
    };
    let at_price = |best: &mut Solution, price: f64| {
        let cost = |values: &Vec<usize>| problem.seconds(values) + price * problem.memory(values);
        let (found, bound) = eliminate(problem, &everything, price);
        best.lower_bound = best.lower_bound.max(bound - price * problem.budget);
        let starts = if cost(&found) <= bound * (1.0 + 1e-9) {
            Vec::new()
        } else {
            vec![found.clone(), best.values.clone(), leanest.clone()]
        };
        let descended = starts.into_iter().map(|start| problem.descend(start, price));
        descended.fold(found, |best, other| if cost(&other) < cost(&best) { other } else { best })
    };
    let mut heavy = at_price(&mut best, 0.0);
    let mut light = leanest.clone();
    offer(&mut best, &heavy);
    // The next price is that at which the best values so far on each side of the budget cost the same.
    for _ in 0..if problem.memory(&heavy) > problem.budget { 10 } else { 0 } {
        let price = ((problem.seconds(&light) - problem.seconds(&heavy))
            / (problem.memory(&heavy) - problem.memory(&light)))
        .max(0.0);
        let found = at_price(&mut best, price);
        offer(&mut best, &found);
        let side = if problem.memory(&found) > problem.budget { &mut heavy } else { &mut light };
        if problem.memory(&std::mem::replace(side, found)) == problem.memory(side) {
            break;
        }
    }
    if best.seconds > best.lower_bound * (1.0 + 1e-9) {
        if let Some(exact) = integer::solve(problem, &everything) {
            offer(&mut best, &exact);
            best.lower_bound = best.seconds;
        } else {
            for around in [&heavy, &light] {
                let storage =
                    problem.domains(|at, value| value == around[at] || problem.variables[at].memory[value] > 0.0);
                integer::solve(problem, &storage).into_iter().for_each(|values| offer(&mut best, &values));
            }
        }
    }
    Solution { lower_bound: best.lower_bound.min(best.seconds), ..best }
}
