use depute_ir::{NodeId, Program};
use depute_lower::{DeviceProfile, Link};

use crate::problem::Model;
use crate::{Placements, Request, plan, solve, strategy};

fn request(mesh: &str, share: f64) -> Request {
    let mut request = Request::new(mesh.parse().unwrap(), DeviceProfile::new("cpu", 100.0, 50.0, 1.0));
    request.links.fill(Link { gbps: 5.0, latency_us: 20.0 });
    request.max_weight_share = share;
    request
}

fn mlp(batch: usize, width: usize, hidden: usize) -> Program {
    let text = format!(
        "%a = parameter \"a\" : f32[{width}, {hidden}] grad  %b = parameter \"b\" : f32[{hidden}, {width}] grad
         %x = input : f32[{batch}, {width}]
         %h = aten.mm.default(%x, %a)  %r = aten.relu.default(%h)  %y = aten.mm.default(%r, %b)  return (%y)"
    );
    text.parse().unwrap()
}

fn placements(program: &Program, request: &Request) -> Vec<String> {
    let summary = plan(program, request).unwrap().summary();
    let placed = summary
        .inputs
        .iter()
        .chain(&summary.weights)
        .map(|placed| format!("{}={}", placed.name, placed.placements.join(",")));
    placed.chain(summary.collectives.iter().map(|(name, count)| format!("{count} {name}"))).collect()
}

#[test]
fn operands_inside_lists_are_costed_on_local_shapes_and_uneven_sizes_round_up() {
    for (rows, local) in [(8, 2), (7, 2), (13, 4)] {
        let text = format!(
            "%a = input : f32[{rows}, 4]  %b = input : f32[{rows}, 6]  %c = aten.cat.default([%a, %b], 1)  return (%c)"
        );
        let program: Program = text.parse().unwrap();
        let request = request("4", 1.0);
        let cat = program.graph().node(NodeId::new(2));
        let strategies = strategy::of_call(cat, &request).unwrap();
        let by_rows = strategies.iter().find(|strategy| strategy.result == "S0".parse().unwrap()).unwrap();
        let (scratch, call) = strategy::alone(cat, by_rows, &request.mesh).unwrap();
        let shapes: Vec<_> =
            scratch.node(call).inputs().map(|input| input.tensor().unwrap().static_shape().unwrap()).collect();
        assert_eq!(shapes, [[local, 4], [local, 6]]);
        assert!((by_rows.seconds - (1e-6 + (local * 20 * 4) as f64 / 50e9)).abs() < 1e-15);
    }
}

#[test]
fn a_large_batch_is_data_parallel_and_a_tight_budget_gives_columns_then_rows() {
    assert_eq!(
        placements(&mlp(8192, 256, 1024), &request("4", 1.0)),
        ["x=S0", "a=R", "b=R", "1 all_gather_into_tensor"]
    );
    assert_eq!(placements(&mlp(8192, 256, 1024), &request("2x2", 1.0))[1..3], ["a=R,R", "b=R,R"]);
    assert_eq!(placements(&mlp(8, 1024, 4096), &request("4", 0.25)), ["x=R", "a=S1", "b=S0", "1 all_reduce"]);
}

#[test]
fn small_plans_equal_brute_force() {
    let mut with_a_gap = 0;
    for (batch, width, hidden) in
        [(4, 64, 256), (64, 30, 50), (512, 128, 64), (7, 500, 9), (2048, 16, 16), (96, 96, 384)]
    {
        for (mesh, share) in [("2", 1.0), ("2", 0.8), ("2", 0.6), ("3", 0.7), ("4", 0.5), ("4", 0.65)] {
            let problem = Model::new(&mlp(batch, width, hidden), &request(mesh, share)).unwrap().problem;
            let sizes: Vec<usize> = problem.variables.iter().map(|variable| variable.picks.len()).collect();
            let values =
                |mut index: usize| sizes.iter().map(|size| (index % size, index /= size).0).collect::<Vec<_>>();
            let every = (0..sizes.iter().product()).map(values);
            let least = |fits: bool| {
                every
                    .clone()
                    .filter(|own| !fits || problem.memory(own) <= problem.budget)
                    .map(|own| problem.seconds(&own))
                    .fold(f64::INFINITY, f64::min)
            };
            let solution = solve::solve(&problem);
            assert!(
                problem.memory(&solution.values) <= problem.budget
                    && solution.lower_bound <= least(true) * (1.0 + 1e-6)
            );
            assert!(
                (solution.seconds / least(true) - 1.0).abs() < 1e-6,
                "{batch} {width} {hidden} on {mesh} within {share}"
            );
            with_a_gap += usize::from(least(true) > least(false));
        }
    }
    assert!(with_a_gap > 5);
}

#[test]
fn an_impossible_request_names_its_conflict() {
    let refusal = |mesh, share, pins: &[(&str, &str)]| {
        let mut request = request(mesh, share);
        request.pins = pins.iter().map(|(name, to)| ((*name).to_owned(), to.parse::<Placements>().unwrap())).collect();
        plan(&mlp(4, 64, 64), &request).err().unwrap().to_string()
    };
    assert!(refusal("8", 1.0, &[("x", "S0")]).starts_with("`x`, of the shape [4, 64], cannot be S0 on the mesh 8"));
    assert!(refusal("2", 0.4, &[]).ends_with("the least that fits is 0.5"));
    assert!(refusal("2", 0.6, &[("a", "R")]).ends_with("with these pins; the least that fits is 0.75"));
    assert!(refusal("2", 1.0, &[("c*", "R")]).contains("`c*` names no input"));
}

#[test]
fn a_rank_has_local_vals_and_is_not_sharded_again() {
    let program = mlp(7, 64, 130);
    let mut request = request("4", 0.26);
    request.pins.push(("0".into(), "S0".parse().unwrap()));
    let last = plan(&program, &request).unwrap().program_of(3).unwrap();
    let val = |program: &Program, name: &str| {
        program.graph().nodes().find(|node| &*node.name == name).unwrap().val.to_string()
    };
    assert_eq!(
        [val(&last, "a"), val(&last, "b"), val(&program, "a")],
        ["f32[64, 31] grad", "f32[31, 64] grad", "f32[64, 130] grad"]
    );
    assert_eq!(last.graph().node(last.graph().outputs()[0]).val.to_string(), "f32[1, 64] grad");
    assert!(plan(&last, &request).err().unwrap().to_string().contains("sharded already"));
}
