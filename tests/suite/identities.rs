//! An identity makes no delegate and no boundary, and blockers are ranked for each backend.

use depute::explain::Explanation;
use depute::lower::{Mode, Report};
use depute::{Backends, Plan, Program, verify};
use depute_tests::{assert_close, run, session};

use crate::plugins::route;

const BETWEEN: &str =
    "%x = input : f32[4]  %a = aten.sin.default(%x)  %same = IDENTITY  %b = aten.cos.default(%same)  return (%b)";

fn lowered(text: &str, targets: &[&str]) -> (Program, Vec<Report>) {
    route(&text.parse().unwrap(), &Backends::default(), targets, Mode::DRY_RUN).unwrap()
}

fn regions(reports: &[Report]) -> Vec<String> {
    reports.iter().flat_map(|report| &report.regions).map(|region| region.nodes.join(" ")).collect()
}

#[test]
fn one_that_is_left_out_does_not_split_a_region() {
    for (op, rest) in [("dropout", ", 0.1, False"), ("clone", ""), ("view", ", [4]"), ("_to_copy", ", f32")] {
        let text = BETWEEN.replace("IDENTITY", &format!("aten.{op}.default(%a{rest})"));
        let (program, reports) = lowered(&text, &[&format!("cuda:except_op={op}"), "cpu"]);
        assert_eq!(regions(&reports), ["a b"], "{op}");
        assert_eq!(Explanation::new(&program, &reports).identities, ["same"]);
        Plan::of(&reports).replay(&text.parse().unwrap(), &Backends::default(), Mode::DRY_RUN).unwrap();
    }
}

#[test]
fn one_alone_is_no_delegate_and_one_among_others_stays() {
    let text = BETWEEN.replace("IDENTITY", "aten.dropout.default(%a, 0.1, False)");
    assert_eq!(regions(&lowered(&text, &["cpu:op=dropout"]).1), [""; 0]);
    assert_eq!(regions(&lowered(&text, &["cpu"]).1), ["a same b"]);
}

#[test]
fn a_plan_that_gives_one_a_region_still_replays() {
    let plan = r#"{"version": 1, "steps": [{"backend": "cuda", "regions": [["a"], ["b"]]}, {"backend": "cpu", "regions": [["same"]]}]}"#;
    let program = BETWEEN.replace("IDENTITY", "aten.dropout.default(%a, 0.1, False)").parse().unwrap();
    let (_, reports) =
        serde_json::from_str::<Plan>(plan).unwrap().replay(&program, &Backends::default(), Mode::DRY_RUN).unwrap();
    assert_eq!(regions(&reports), ["a", "b"]);
}

#[test]
fn a_copy_of_state_keeps_the_old_value_when_it_is_removed() {
    let program: Program = "%a = state buffer \"a\" [1.0, 2.0] : f32[2]  %b = state buffer \"b\" [3.0, 4.0] : f32[2]
        %x = input : f32[2]  %old_a = aten.clone.default(%a)  %old_b = aten.clone.default(%b)
        %next = aten.add.Tensor(%b, %x)  write %a <- %next  write %b <- %old_a  return (%old_a, %old_b)"
        .parse()
        .unwrap();
    let inputs = verify::generated_inputs(&program).unwrap();
    let lowered = depute_tests::lower(&program, &["cpu"]);
    assert_eq!(lowered.graph().delegates()[0].ops.len(), 1);
    let mut sessions = [&lowered, &program].map(session);
    for _ in 0..3 {
        let [actual, expected] = sessions.each_mut().map(|session| run(session, &inputs).unwrap());
        for (actual, expected) in actual.iter().zip(&expected) {
            assert_close(actual.as_ref().unwrap(), expected.as_ref().unwrap(), "a copy of state");
        }
    }
}

#[test]
fn a_blocker_is_ranked_although_a_later_backend_took_it() {
    let text = BETWEEN.replace("IDENTITY", "aten.silu.default(%a)");
    let (program, reports) = lowered(&text, &["cuda:except_op=aten.silu", "cpu"]);
    let explanation = Explanation::new(&program, &reports).to_string();
    assert!(explanation.contains("cuda: supporting aten.silu would merge 2 delegates into 1"), "{explanation}");
}
