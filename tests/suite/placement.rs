//! The cost model, and `auto`.

use std::sync::Arc;

use depute::explain::Explanation;
use depute::ir::{Builder, DType, NodeId, TensorType, args};
use depute::lower::{DeviceProfile, Link, Mode, Work};
use depute::partitioners::{CostPartitioner, Priced};
use depute::{Backends, Program, Tensor};
use depute_conformance::Simulator;
use depute_tests::case;
use proptest::prelude::*;

use crate::plugins::{route, with};

fn profile(gflops: f64, latency_us: f64) -> DeviceProfile {
    let mut profile = DeviceProfile::new("sim", gflops, 500.0, 0.5);
    profile.host_link = Some(Link { gbps: 10.0, latency_us });
    profile
}

#[test]
fn views_are_free_and_every_tensor_counts() {
    let program: Program = "%a = input : f32[8, 4]  %b = input : f32[8, 6]  %w = parameter \"w\" : f32[5, 10]
        %c = aten.cat.default([%a, %b], 1)  %d = aten.linear.default(%c, %w)
        %e = aten.transpose.int(%d, 0, 1)  return (%e)"
        .parse()
        .unwrap();
    let [cat, linear, transpose] = [3, 4, 5].map(|at| Work::of(program.graph().node(NodeId::new(at))));
    assert_eq!((cat.value_bytes, cat.weight_bytes), (4.0 * (32.0 + 48.0 + 80.0), 0.0));
    assert_eq!(
        (linear.flops, linear.value_bytes, linear.weight_bytes),
        (2.0 * 8.0 * 10.0 * 5.0, 4.0 * (80.0 + 40.0), 200.0)
    );
    assert_eq!(transpose, Work::default());
    let seconds = |gflops| DeviceProfile::new("any", gflops, 1.0, 1.0).seconds(linear);
    assert!((seconds(1000.0) - 1.68e-6).abs() < 1e-12 && (seconds(0.1) - 9e-6).abs() < 1e-12);
}

#[test]
fn built_in_profiles_are_read_and_senseless_ones_refused() {
    for name in ["cpu", "a100", "H100", "t4"] {
        assert!(depute::device_profile(name).unwrap().gflops > 10.0);
    }
    let text = |gflops: &str| format!(r#"{{"backend": "cpu", "gflops": {gflops}, "memory_gbps": 1, "launch_us": 0}}"#);
    assert!(DeviceProfile::from_json(&text("1")).is_ok());
    assert!(
        ["0", "-1", "1e300", "1, \"glfops\": 2"].iter().all(|gflops| DeviceProfile::from_json(&text(gflops)).is_err())
    );
}

/// Each step is an op and two earlier values.
fn random_program(steps: &[(u8, usize, usize)], rows: usize) -> Program {
    let mut builder = Builder::new();
    let mut values = vec![builder.input("x", TensorType::new(DType::F32, [rows, 128]))];
    for (at, (op, a, b)) in steps.iter().enumerate() {
        let a = values[values.len() - 1 - a % values.len()];
        let b = values[b % values.len()];
        let next = match op {
            0 => builder.call("aten.sin", args![a]),
            1 => builder.call("aten.relu", args![a]),
            2 => builder.call("aten.add.Tensor", args![a, b]),
            _ => {
                let weight =
                    builder.constant(&format!("w{at}"), Tensor::filled(DType::F32, &[128, 128], |_| Ok(())).unwrap());
                builder.call("aten.linear", args![a, weight])
            }
        };
        values.push(next.unwrap());
    }
    Program::new(builder.finish(vec![values[values.len() / 2], values[values.len() - 1]])).unwrap()
}

proptest! {
    #![proptest_config(crate::seeded(120))]

    #[test]
    fn auto_is_as_good_as_brute_force_and_never_worse_than_the_host(
        steps in prop::collection::vec((0..5u8, 0..3usize, 0..9usize), 2..9),
        rows in 8..200usize,
        latency_us in 1.0..30.0,
        weights_that_fit in 0..7u8,
    ) {
        let program = random_program(&steps, rows);
        let mut device = profile(2000.0, latency_us);
        device.memory_mb = Some(0.066 * f64::from(weights_that_fit));
        let simulator = Simulator::new("sim").supporting(&["aten.relu", "aten.add", "aten.linear"]);
        let simulator = simulator.with_profile(device.clone());
        let (_, reports) = route(&program, &with(&[&simulator]), &["auto:backend=sim"], Mode::DRY_RUN).unwrap();
        let taken: Vec<&String> = reports[0].regions.iter().flat_map(|region| &region.nodes).collect();

        let host = Priced::new(Backends::default().get("cpu").unwrap(), depute::device_profile("cpu").unwrap());
        let model = CostPartitioner::new(Priced::new(Arc::new(simulator), device), host);
        let graph = program.graph();
        let calls: Vec<NodeId> = graph.nodes().filter(|node| node.op().is_some()).map(|node| node.id()).collect();
        let is_in = |subset: u32, node: NodeId| subset >> calls.binary_search(&node).unwrap() & 1 == 1;
        let of_subset = |subset: u32| model.predict(graph, |node| is_in(subset, node.id())).total();
        let chosen = model.predict(program.graph(), |node| taken.iter().any(|name| **name == *node.name)).total();
        let best = (0..1 << calls.len()).map(of_subset).fold(f64::INFINITY, f64::min);
        prop_assert!(chosen <= best * 1.0001 && chosen <= of_subset(0), "{chosen} against {best} in {program}");
    }
}

#[test]
fn a_region_that_does_not_pay_stays_behind_with_its_sums() {
    let case = case("linear-sin-linear");
    let simulator = Simulator::new("sim").with_profile(profile(2000.0, 20.0));
    let backends = with(&[&simulator]);
    let (planned, reports) = route(&case.program(), &backends, &["auto:backend=sim"], Mode::DRY_RUN).unwrap();
    crate::snapshot("auto_leaves_a_small_model", Explanation::new(&planned, &reports));
    case.check_on(
        backends.runtime(),
        1,
        &route(&case.program(), &backends, &["auto:backend=sim"], Mode::default()).unwrap().0,
    );
    assert_eq!(simulator.transfers().bytes, 0);
}

#[test]
fn a_budget_lets_in_as_many_equal_layers_as_fit_in_one_region() {
    let program = random_program(&[(4, 0, 0); 200], 256);
    let simulator = Simulator::new("sim").with_profile(profile(2000.0, 5.0));
    let (_, reports) =
        route(&program, &with(&[&simulator]), &["auto:backend=sim:memory_mb=3.3"], Mode::DRY_RUN).unwrap();
    assert_eq!(reports[0].regions.iter().map(|region| region.nodes.len()).collect::<Vec<_>>(), [50]);
    assert!(reports[0].left[0].reason.to_string().contains("exceed the memory budget"));
}
