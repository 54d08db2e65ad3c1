//! The built command, as a user or an outside check calls it.

mod folder;
#[cfg(target_os = "linux")]
mod limits;
mod methods;
#[cfg(target_os = "linux")]
mod outputs;

use std::fs;

use depute_tests::{assert_close, case, fixture, saved};
use serde_json::{Value, json};

use crate::folder::Folder;

/// A command or a flag that is changed or removed here breaks scripts that were written against a release.
#[test]
fn the_commands_and_flags_are_as_promised() {
    let folder = Folder::with("identity");
    let top = folder.ok("-h");
    let commands = top.split("Commands:\n").nth(1).unwrap().lines().map_while(|line| line.split_whitespace().next());
    let pages: Vec<_> = commands.filter(|name| *name != "help").map(|name| folder.ok(&format!("{name} -h"))).collect();
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path("../../../../snapshots");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::assert_snapshot!("command_line_surface", pages.join("\n")));
}

#[test]
fn the_readme_model_reads_digits() {
    let folder = Folder(tempfile::tempdir().unwrap());
    ["model.pt2", "input-0.safetensors"]
        .iter()
        .for_each(|file| folder.put(file, &fs::read(fixture("digits").join(file)).unwrap()));
    let expected = depute::tensor_file::read(fixture("digits/expected-0.safetensors")).unwrap();
    let digits: Vec<String> = expected[0].1.to_vec::<i64>().unwrap().iter().map(i64::to_string).collect();
    assert!(folder.ok("lower model.pt2 -o digits.dpt").starts_with("1 delegate\n"));
    assert!(
        folder.ok("run digits.dpt -i input-0.safetensors").starts_with(&format!("0: i64[10] {}\n", digits.join(" ")))
    );
}

#[test]
fn calls_share_a_session_and_an_artifact_can_be_lowered_onto_itself() {
    let folder = Folder::with("buffer-read-before-and-after-write");
    let summary = folder.ok("lower model.pt2 -o lowered --to cpu:source_fn=torch.nn.Linear");
    assert!(summary.contains("1 x aten.sin.default: not selected") && summary.contains("% of FLOPs"), "{summary}");
    folder.ok("lower lowered -o lowered");
    folder.ok("run lowered -i input-0.safetensors -o 0 -i input-1.safetensors -o 1 --threads 2");
    let [made, expected] = ["1", "expected-1.safetensors"]
        .map(|file| depute::tensor_file::read(folder.0.path().join(file)).unwrap().remove(0));
    assert_eq!(made.0, "0");
    assert_close(made.1.as_ref().unwrap(), expected.1.as_ref().unwrap(), "the second call");
    let timing: Value = serde_json::from_str(&folder.ok("bench lowered -i input-0.safetensors --json")).unwrap();
    assert!(timing["median_ms"].is_f64());
}

#[test]
fn show_gives_json() {
    let folder = Folder::with("cond");
    folder.ok("decompose model.pt2 -o core.pt2");
    folder.ok("lower core.pt2 -o lowered --to cpu:source_fn=torch.nn.Linear");
    let shown: Value = serde_json::from_str(&folder.ok("show lowered --json")).unwrap();
    assert_eq!(
        shown["delegates"][0],
        json!({"name": "lowered_module_0", "backend": "cpu", "ops": ["aten.permute.default", "aten.addmm.default"]})
    );
    assert_eq!(shown["subgraphs"]["true_graph_0"]["nodes"][1]["kind"], "call_delegate");
    let nodes = shown["nodes"].as_array().unwrap();
    let getitem = &nodes[nodes.len() - 2];
    let output = &nodes[nodes.len() - 1];
    assert_eq!(getitem["val"], json!({"dtype": "float32", "shape": [3, 8], "requires_grad": false}));
    assert!(
        ["source_fn", "module", "stack_trace"].iter().all(|key| getitem.get(key) == Some(&Value::Null))
            && output["kind"] == "output"
    );
}

#[test]
fn a_refusal_names_its_cause_and_leaves_no_file() {
    let folder = Folder::with("linear-sin-linear");
    let archive = case("identity").files["model.pt2"].bytes().unwrap();
    folder.put("cut.pt2", &archive[..archive.len() / 2]);
    folder.put("cut.dpt", &saved(&case("identity").program())[..60]);
    folder.put(
        "unknown.dpt",
        &saved(&r#"%x = input : f32[1] %y = opaque "my.op.default"("x" = %x) : f32[1] return (%y)"#.parse().unwrap()),
    );
    folder.put("narrow", case("float16").files["input-0.safetensors"].bytes().unwrap());
    let before = fs::read_dir(&folder.0).unwrap().count();
    for (words, status, cause) in [
        ("lower absent.pt2 -o out", 1, "absent.pt2: "),
        ("lower cut.pt2 -o out", 1, "truncated"),
        ("lower cut.dpt -o out", 1, "truncated"),
        ("lower narrow -o out", 1, "safetensors file, which holds no graph"),
        ("lower unknown.dpt -o out", 1, "my.op.default"),
        ("lower model.pt2 -o absent/out", 1, "absent/out: "),
        ("run model.pt2 -i expected-0.safetensors -o out", 1, "input `args_0` is missing, `0` is not an input"),
        ("run model.pt2 -i input-0.safetensors -o out -i narrow -o second", 1, "has the dtype float16"),
        ("run model.pt2 -i model.pt2 -o out", 1, "not a safetensors file"),
        ("split model.pt2 -o out --before head", 1, "matches nothing"),
        ("shard model.pt2 -o out --mesh 2 --max-weight-share 0.1", 1, "the least that fits is 0.5"),
        ("shard model.pt2 -o out --mesh 2x0", 2, "--mesh"),
        ("lower model.pt2 -o out --to tpu", 2, "unknown backend `tpu`"),
        ("lower model.pt2 -o out --to cpu:colour=red", 2, "unknown key `colour`"),
        ("run model.pt2 -i narrow -i narrow -o out", 2, "each -i needs its -o"),
    ] {
        let outcome = folder.depute(words);
        assert!(outcome.0 == status && outcome.1.contains(cause), "{words}: {outcome:?}");
    }
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), before);
}

#[test]
fn a_plan_is_saved_edited_replayed_and_checked() {
    let folder = Folder::with("linear-sin-linear");
    folder.ok("explain model.pt2 --to cpu:except_op=sin --save-plan plan --html page");
    folder.ok("explain model.pt2 --to cpu:except_op=sin --check-plan plan");
    let (status, message) = folder.depute("explain model.pt2 --check-plan plan");
    assert!(status == 1 && message.contains("`sin` is not in the plan"), "{message}");

    let plan = |regions| {
        format!("\u{feff}{:#}", json!({"version": 1, "steps": [{"backend": "cpu", "regions": regions}]}))
            .replace('\n', "\r\n")
    };
    folder.put("plan", plan(json!([["linear"], ["sin", "linear_1"], ["add"]])).as_bytes());
    assert!(folder.ok("lower model.pt2 -o out --plan plan --require-full").starts_with("3 delegates"));
    for (regions, cause) in
        [(json!([["linear", "linear_1"]]), "would close a cycle"), (json!([["cos"]]), "is not in the model")]
    {
        folder.put("plan", plan(regions).as_bytes());
        let (status, message) = folder.depute("lower model.pt2 -o out --plan plan");
        assert!(status == 1 && message.contains(cause), "{message}");
    }
}

#[test]
fn explain_verify_and_profile() {
    let folder = Folder::with("linear-sin-linear");
    let report: Value = serde_json::from_str(&folder.ok("explain model.pt2 --to cpu:except_op=sin --json")).unwrap();
    assert_eq!(
        (&report["nodes"][1]["reasons"][0]["kind"], &report["blockers"][0]["delegates_after"]),
        (&json!("not_selected"), &json!(1))
    );
    let (status, message) = folder.depute("lower model.pt2 -o out --to cpu:except_op=sin --require-full");
    assert!(status == 1 && message.contains("supporting aten.sin would merge 2 delegates into 1"), "{message}");
    assert!(folder.ok("verify model.pt2 --to cpu:except_op=sin").starts_with("2 delegates compared"));

    folder.ok("lower model.pt2 -o out");
    let timing: Value =
        serde_json::from_str(&folder.ok("bench out -i input-0.safetensors --profile --trace trace --json")).unwrap();
    assert!(
        ["a", "b"].iter().all(|name| timing["profile"]["modules"]
            .as_array()
            .unwrap()
            .iter()
            .any(|row| row["name"] == *name))
    );
    let trace: Value = serde_json::from_slice(&fs::read(folder.0.path().join("trace")).unwrap()).unwrap();
    assert_eq!(trace["traceEvents"].as_array().unwrap().last().unwrap()["name"], "lowered_module_0");

    folder.ok("verify out -i input-0.safetensors");
    let mut damaged = fs::read(folder.0.path().join("out")).unwrap();
    let last_weight = damaged.len() - 9;
    damaged[last_weight] ^= 1;
    folder.put("out", &damaged);
    assert!(folder.depute("verify out").1.contains("the weights do not match their checksum"));
}

#[test]
fn verify_gives_the_ratio_of_each_quantized_layer() {
    let folder = Folder(tempfile::tempdir().unwrap());
    folder.put("model.pt2", depute_tests::quantized_case("tiny-linear").files["model.pt2"].bytes().unwrap());
    let text = folder.ok("verify model.pt2");
    assert!(text.contains("  layers.0.0 (aten.linear.default)\n") && text.ends_with("with no mismatch\n"), "{text}");
    let report: Value = serde_json::from_str(&folder.ok("verify model.pt2 --json")).unwrap();
    let layers = report["delegates"][0]["layers"].as_array().unwrap();
    assert_eq!(layers.iter().map(|layer| &layer["op"]).collect::<Vec<_>>(), [&json!("aten.linear.default"); 2]);
    assert!(layers.iter().all(|layer| layer["snr_db"].as_f64().is_none_or(|db| db > 45.0)), "{report}");
}
