//! What a plugin author relies on: patterns, limits, late decomposition, reasons, plans and verification.

use std::sync::Arc;

use depute::explain::Explanation;
use depute::lower::{Mode, Report, to_backends};
use depute::partitioners::{Pattern, PatternPartitioner, source_calls};
use depute::{Backends, Plan, Program, Target, Tensor, to_backend, verify};
use depute_conformance::Simulator;
use depute_tests::{case, every_export, reloaded};

use crate::delegation::tagging;
use crate::snapshot;

pub fn with(simulators: &[&Simulator]) -> Backends {
    simulators
        .iter()
        .fold(Backends::default(), |backends, simulator| backends.with((*simulator).clone(), (*simulator).clone()))
}

pub fn route(
    program: &Program,
    backends: &Backends,
    targets: &[&str],
    mode: Mode,
) -> Result<(Program, Vec<Report>), depute::lower::Error> {
    let partitioners: Vec<_> =
        targets.iter().flat_map(|target| Target::parse(target).unwrap().partitioners(backends).unwrap()).collect();
    to_backends(program, &partitioners.iter().map(|boxed| &**boxed).collect::<Vec<_>>(), mode)
}

fn regions(reports: &[Report]) -> Vec<String> {
    let regions = reports.iter().flat_map(|report| {
        report.regions.iter().map(|region| format!("{}: {}", report.backend, region.nodes.join(" ")))
    });
    regions.collect()
}

#[test]
fn our_backends_pass_the_kit() {
    let backends = with(&[&Simulator::new("sim")]);
    for name in ["cpu", "sim"] {
        let outcome = depute_conformance::check(&backends, name);
        outcome.assert_passed();
        assert!(outcome.ops.len() > depute::ir::Op::all().len() * 9 / 10, "{outcome}");
    }
}

#[test]
fn the_kit_fails_a_backend_that_claims_too_much_or_is_wrong_or_claims_nothing() {
    let simulator = Simulator::new("sim").supporting(&["aten.cos", "aten.tanh"]);
    for (faulty, sign) in [
        (simulator.clone().unable_to_compile("aten.cos"), "failed to compile"),
        (simulator.with_wrong_kernel("aten.cos"), "at element"),
    ] {
        let failures = depute_conformance::check(&with(&[&faulty]), "sim").failures;
        assert!(
            !failures.is_empty()
                && failures.iter().all(|failure| failure.contains("(aten.cos.default)") && failure.contains(sign)),
            "{failures:?}"
        );
    }
    let idle = depute_conformance::check(&with(&[&Simulator::new("sim").supporting(&[])]), "sim");
    assert!(std::panic::catch_unwind(|| idle.assert_passed()).is_err());
}

fn fifty_ops() -> Program {
    let op = |at: usize| if at == 31 { "tanh" } else { ["sin", "neg", "abs"][at % 3] };
    let lines = (1..=50).map(|at| {
        format!("%v{at} = aten.{}.default(%v{}) trace(\"File \\\"net.py\\\", line {at}\")\n", op(at), at - 1)
    });
    format!("%v0 = input : f32[4, 4]\n{}return (%v50)", lines.collect::<String>()).parse().unwrap()
}

#[test]
fn verify_finds_the_one_wrong_kernel_among_fifty() {
    let program = fifty_ops();
    let right = Simulator::new("sim");
    let verdict = |simulator: &Simulator| {
        let backends = with(&[simulator]);
        let inputs = verify::generated_inputs(&program).unwrap();
        let (planned, reports) = route(&program, &backends, &["sim"], Mode::DRY_RUN).unwrap();
        let inputs: Vec<_> = inputs.iter().map(|input| Tensor::as_ref(input).unwrap()).collect();
        verify::delegates(&planned, &reports, &backends, &inputs).unwrap().remove(0)
    };
    assert!(verdict(&right).calls == 1 && verdict(&right).mismatch.is_none());
    let mismatch = verdict(&right.with_wrong_kernel("aten.tanh")).mismatch.unwrap();
    assert!(mismatch.starts_with("node `v31` (aten.tanh.default) at net.py:31: result 0 has"), "{mismatch}");
}

#[test]
fn a_compile_failure_is_narrowed_to_its_op_which_can_be_skipped() {
    let backends = with(&[&Simulator::new("sim").unable_to_compile("aten.tanh")]);
    let mut mode = Mode::default();
    let error = route(&fifty_ops(), &backends, &["sim"], mode).unwrap_err().to_string();
    assert!(error.starts_with("`sim` failed to compile node `v31` (aten.tanh.default) at net.py:31"), "{error}");
    mode.skip_uncompilable = true;
    let report = route(&fifty_ops(), &backends, &["sim"], mode).unwrap().1.remove(0);
    assert_eq!((report.regions.len(), report.left.len()), (2, 1));
    assert_eq!(report.left[0].reason.to_string(), "failed to compile: the simulator ran out of instructions");
}

#[test]
fn each_backend_gets_the_form_that_it_wants() {
    let case = case("linear-sin-linear");
    let parts = Simulator::new("parts").supporting(&["aten.mm", "aten.sin"]);
    let whole = Simulator::new("whole").supporting(&["aten.linear"]);
    let backends = with(&[&parts, &whole, &Simulator::new("views").supporting(&["aten.permute"])]);
    let expectations: [(&[&str], &[&str]); 4] = [
        (&["parts"], &["parts: mm", "parts: sin mm_1"]),
        (&["parts", "whole"], &["parts: sin", "whole: linear", "whole: linear_1"]),
        (&["parts", "whole:module=b"], &["parts: mm", "parts: sin", "whole: linear_1"]),
        (&["views"], &[]),
    ];
    for (targets, expected) in expectations {
        let (program, reports) = route(&case.program(), &backends, targets, Mode::default()).unwrap();
        assert_eq!(regions(&reports), expected);
        assert_eq!(reports[0].expanded.is_empty(), !expected.contains(&"parts: mm"));
        case.check_on(backends.runtime(), 1, &program);
        let replayed = Plan::of(&reports).replay(&case.program(), &backends, Mode::default()).unwrap().0;
        case.check_on(backends.runtime(), 1, &replayed);
    }
}

#[test]
fn limits_compose() {
    let case = case("parallel-branches");
    let backends = with(&[&Simulator::new("sim")]);
    let expectations: [(&str, &[&str]); 5] = [
        ("sim:op=linear,sin:regions=connected", &["sim: linear sin", "sim: linear_1 sin_1", "sim: linear_2 sin_2"]),
        ("sim:source_fn=nn.Linear:regions=per_match:max_regions=2", &["sim: linear", "sim: linear_1"]),
        ("sim:max_weight_mb=0.0006", &["sim: linear sin linear_1 sin_1 mul", "sim: linear_2 sin_2 mul_1"]),
        ("sim:op=linear,mul:max_weight_mb=0.0001", &["sim: mul mul_1"]),
        ("sim:except_op=sin:min_nodes=3:option=level=3", &["sim: linear linear_1 linear_2"]),
    ];
    for (target, expected) in expectations {
        let (program, reports) = route(&case.program(), &backends, &[target], Mode::default()).unwrap();
        assert_eq!(regions(&reports), expected, "{target}");
        let program = reloaded(&program);
        assert_eq!(
            program.graph().delegates()[0].options.get("level").is_some_and(|level| level == "3"),
            target.contains("option")
        );
        case.check_on(backends.runtime(), 1, &program);
    }
}

#[test]
fn patterns_match_shared_values_and_are_never_torn() {
    let program: Program = "
        %x = input : f32[4]
        %shared = aten.neg.default(%x)
        %gate = aten.sigmoid.default(%shared)
        %swish = aten.mul.Tensor(%gate, %shared)
        %other = aten.mul.Tensor(%gate, %x)
        %sorted = aten.sort.default(%shared)
        %values = getitem(%sorted, 0)
        %wave = aten.sin.default(%values)
        return (%swish, %other, %wave)"
        .parse()
        .unwrap();
    let negated = Pattern::op("neg", [Pattern::any().when(|node| node.is_leaf())]);
    let swish = Pattern::op("mul", [negated.clone(), Pattern::op("sigmoid", [negated.clone()])]);
    let wave = Pattern::op("sin", [Pattern::op("sort", [negated])]);
    let taken = |patterns: &[&Pattern]| {
        let partitioner = PatternPartitioner::new(Arc::new(Simulator::new("sim")), patterns.iter().copied().cloned());
        regions(&[to_backend(&program, &partitioner).unwrap().report])
    };
    assert_eq!(taken(&[&swish]), [""; 0]);
    assert_eq!(taken(&[&swish.clone().in_either_order()]), ["sim: shared gate swish"]);
    assert_eq!(taken(&[&swish.in_either_order(), &wave]), ["sim: shared gate swish sorted wave"]);
}

#[test]
fn a_source_call_has_its_inputs_weights_and_outputs() {
    for case in every_export("module-called-twice") {
        let query = tagging(|graph, _| {
            let counts = source_calls(graph, "nn.Linear")
                .into_iter()
                .map(|call| [call.inputs.len(), call.weights.len(), call.outputs.len()]);
            assert_eq!(counts.collect::<Vec<_>>(), [[1, 2, 1]; 2]);
        });
        to_backend(&case.program(), &query).unwrap();
    }
}

#[test]
fn the_simulator_counts_what_a_cut_costs() {
    let case = case("linear-sin-linear");
    let simulator = Simulator::new("sim");
    let backends = with(&[&simulator]);
    let counts = ["sim", "sim:except_op=sin"].map(|target| {
        case.check_on(backends.runtime(), 1, &route(&case.program(), &backends, &[target], Mode::default()).unwrap().0);
        (simulator.transfers().uploads, simulator.transfers().downloads, simulator.transfers().bytes)
    });
    assert_eq!(counts, [(1, 1, 2 * 96), (1 + 2, 1 + 2, 6 * 96)]);
}

#[test]
fn an_explanation_gives_reasons_and_ranks_blockers() {
    let backends = with(&[&Simulator::new("sim").supporting(&["aten.linear", "aten.sum", "aten.gt"])]);
    for name in ["linear-sin-linear", "cond"] {
        let (program, reports) =
            route(&case(name).program(), &backends, &["sim", "cpu:op=add:min_nodes=2"], Mode::DRY_RUN).unwrap();
        let explanation = Explanation::new(&program, &reports);
        snapshot(&format!("explain-{name}"), &explanation);
        assert!(explanation.require_full().unwrap_err().to_string().contains("1 x aten.sin.default"));
    }
}

#[test]
fn the_page_keeps_the_models_text_out_of_its_markup() {
    let program: Program =
        r#"%x = input : f32[1] %"</script><img src=x>" = aten.sin.default(%x) return (%"</script><img src=x>")"#
            .parse()
            .unwrap();
    let page = Explanation::new(&program, &[]).to_html("<!--");
    assert!(
        page.contains("img src=x") && !page.contains("<img") && !page.contains("<!--") && !page.contains("innerHTML")
    );
}

#[test]
fn a_backend_with_capitals_in_its_name_can_be_targeted() {
    let case = case("linear-sin-linear");
    let backends = with(&[&Simulator::new("MyNPU")]);
    for target in ["MyNPU", " mynpu : op = sin "] {
        let (program, reports) = route(&case.program(), &backends, &[target], Mode::default()).unwrap();
        assert_eq!((&*reports[0].backend, reports[0].regions.len()), ("MyNPU", 1));
        case.check_on(backends.runtime(), 1, &program);
    }
}
