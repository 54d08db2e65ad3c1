use depute_tests::saved;

use crate::folder::Folder;

/// With `add.dpt` and `re=ad.dpt`, which share a total, an input for the first and an empty one.
fn folder() -> Folder {
    let folder = Folder(tempfile::tempdir().unwrap());
    let total = r#"%total = buffer "total" [1.0] : f32[1]"#;
    let add =
        format!("{total}  %x = input : f32[1]  %sum = aten.add.Tensor(%total, %x)  write %total <- %sum  return ()");
    let read = format!("{total}  %negated = aten.neg.default(%total)  return (%negated)");
    folder.put("add.dpt", &saved(&add.parse().unwrap()));
    folder.put("re=ad.dpt", &saved(&read.parse().unwrap()));
    let x = depute::Tensor::from_values(depute::ir::DType::F32, &[1], &[2.0]).unwrap();
    depute::tensor_file::write(folder.0.path().join("x"), &[("x", x.as_ref().unwrap())]).unwrap();
    depute::tensor_file::write(folder.0.path().join("none"), &[]).unwrap();
    folder
}

const LOWER: &str = "lower --method add=add.dpt --method read=re=ad.dpt -o both";

#[test]
fn a_method_holds_for_the_calls_after_it_and_state_outlasts_a_run_in_a_file() {
    let folder = folder();
    assert!(folder.ok(LOWER).contains("read: 1 delegate"));
    let calls = "run both --method read -i none --method add -i x -i x --method read -i none --save-state state";
    assert_eq!(folder.ok(calls), "0: f32[1] -1.0000\n0: f32[1] -5.0000\n");
    assert_eq!(folder.ok("run both --restore-state state --method read -i none"), "0: f32[1] -5.0000\n");
}

#[test]
fn each_method_may_have_its_own_targets_and_can_be_lowered_further() {
    let folder = folder();
    let is_delegated = |method: &str| folder.ok(&format!("show both --method {method}")).contains("call_delegate");
    folder.ok(&format!("{LOWER} --to cpu:method=read"));
    assert_eq!([is_delegated("add"), is_delegated("read")], [false, true]);
    folder.ok("lower both -o both");
    assert!(is_delegated("add"));
    assert_eq!(folder.ok("run both --method add -i x --method read -i none"), "0: f32[1] -3.0000\n");
}

#[test]
fn a_wrong_method_is_named_with_those_that_there_are() {
    let folder = folder();
    folder.ok(LOWER);
    let mistakes = [
        ("run both --method Add -i x", 1, "there is no method `Add`; the methods are: add, read"),
        ("run both -i x --method read", 2, "no -i follows it"),
        ("lower both -o both --to cpu:method=sum", 2, "there is no method `sum`"),
        ("lower --method add.dpt -o both", 2, "it must be NAME=FILE"),
        ("lower --method a=add.dpt --method a=add.dpt -o both", 2, "there are two methods `a`"),
    ];
    for (words, status, message) in mistakes {
        let outcome = folder.depute(words);
        assert!(outcome.0 == status && outcome.1.contains(message), "{words}: {outcome:?}");
    }
}
