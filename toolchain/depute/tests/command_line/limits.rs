//! The command under the shell's limits on memory, time and the size of files.

use std::fs;
use std::process::Command;

use depute_tests::case;
use depute_tests::hostile::{entries, stored, zipped};
use serde_json::{Value, json};

use crate::folder::{BINARY, Folder};

/// 200 MB of data, and 10 s of processor time.
const CAPS: &str = "ulimit -d 200000; ulimit -t 10";

fn limited(folder: &Folder, limits: &str, words: &str) -> (i32, String) {
    folder.outcome(Command::new("sh").args(["-c", &format!("{limits}; exec \"$0\" {words}"), BINARY]))
}

/// A compressed archive in which the entry whose name ends so is changed.
fn changed(name: &str, ending: &str, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut all = entries(case(name).files["model.pt2"].bytes().unwrap());
    change(&mut all.iter_mut().find(|(name, _)| name.ends_with(ending)).unwrap().1);
    zipped(&all, stored().compression_method(zip::CompressionMethod::Deflated).compression_level(Some(2)))
}

fn with_json(name: &str, ending: &str, change: impl FnOnce(&mut Value)) -> Vec<u8> {
    changed(name, ending, |bytes| {
        let mut value = serde_json::from_slice(bytes).unwrap();
        change(&mut value);
        *bytes = serde_json::to_vec(&value).unwrap();
    })
}

fn with_size(expression: String) -> Vec<u8> {
    with_json("dynamic-batch", "model.json", |model| {
        model["graph_module"]["graph"]["tensor_values"]["args_0"]["sizes"][0]["as_expr"]["expr_str"] =
            expression.into();
    })
}

fn with_weight(sizes: [i64; 2], strides: [i64; 2], offset: i64) -> Vec<u8> {
    with_json("linear-sin-linear", "weights_config.json", |weights| {
        let meta = &mut weights["config"]["a.weight"]["tensor_meta"];
        let int = |value| json!({"as_int": value});
        (meta["sizes"], meta["strides"], meta["storage_offset"]) =
            (sizes.map(int).into(), strides.map(int).into(), int(offset));
    })
}

#[test]
fn what_is_past_a_limit_is_refused_within_little_memory_and_time() {
    let folder = Folder::with("identity");
    let deep = 200_000;
    let sums = (0..40).map(|at| format!("Add(Symbol('s{at}'), Integer(1))")).collect::<Vec<_>>().join(", ");
    let nested = format!("{}0{}", r#"{"as_nested_tensors": ["#.repeat(deep), "]}".repeat(deep));
    for (archive, cause) in [
        (changed("identity", "model.json", |text| text.resize(300 << 20, b' ')), "the limit is 256 MiB"),
        (changed("identity", "model.json", |text| *text = nested.into()), "damaged"),
        (with_size(format!("{}Integer(1){}", "Add(".repeat(deep), ")".repeat(deep))), "size"),
        (with_size(format!("Mul({sums})")), "size"),
        (with_size("Pow(Integer(2), Integer(4000000000))".into()), "size"),
        (with_weight([1 << 20, 1 << 20], [0, 0], 0), "at most 256 MiB"),
        (with_weight([1 << 62, 8], [8, 1], 0), "too large"),
        (with_weight([8, 8], [1 << 62, 1], 0), "needs"),
        (with_weight([8, 8], [8, 1], i64::MAX), "needs"),
        (with_weight([8, 8], [-8, 1], 56), "-8"),
    ] {
        folder.put("bad", &archive);
        let (status, message) = limited(&folder, CAPS, "lower bad -o out");
        assert!(
            status == 1 && message.contains(cause) && !message.contains("internal"),
            "{cause}: {status} {message:.400}"
        );
    }
}

#[test]
fn only_what_the_weights_use_is_inflated() {
    let folder = Folder::with("linear-sin-linear");
    folder.put("padded", &changed("linear-sin-linear", "weight_0", |bytes| bytes.resize(300 << 20, 0)));
    let written = |name: &str| fs::read(folder.0.path().join(name)).unwrap();
    folder.ok("run model.pt2 -i input-0.safetensors -o plain.safetensors");
    let (status, message) = limited(&folder, CAPS, "run padded -i input-0.safetensors -o padded.safetensors");
    assert_eq!(status, 0, "{message}");
    assert_eq!(written("padded.safetensors"), written("plain.safetensors"));
}

#[test]
fn a_result_that_memory_cannot_hold_is_an_error() {
    let folder = Folder::with("identity");
    let text = "%args_0 = input : f32[3, 8]  %y = aten.repeat.default(%args_0, [100000, 100000])  return (%y)";
    folder.put("large", &depute_tests::saved(&text.parse().unwrap()));
    assert_eq!(limited(&folder, CAPS, "lower large -o lowered").0, 0);
    for file in ["large", "lowered"] {
        let (status, message) = limited(&folder, CAPS, &format!("run {file} -i input-0.safetensors"));
        assert!(status == 1 && message.contains("cannot allocate"), "{status} {message}");
    }
}

/// A write past the limit kills the process or, if that signal is ignored, fails as on a full disk.
#[test]
fn a_kill_or_a_full_disk_leaves_the_old_file_whole_also_when_it_is_the_input() {
    let folder = Folder::with("convolutions");
    let read = || fs::read(folder.0.path().join("model.pt2")).unwrap();
    let old = read();
    let count = || fs::read_dir(&folder.0).unwrap().count();
    for command in ["lower", "decompose", "split --stages 2"] {
        let words = format!("{command} model.pt2 -o model.pt2");
        let before = count();
        let (status, message) = limited(&folder, "trap '' XFSZ; ulimit -f 1", &words);
        assert!(status == 1 && message.contains("model.pt2: ") && count() == before, "{message}");
        assert_eq!(limited(&folder, "ulimit -c 0; ulimit -f 1", &words).0, -1);
        assert!(read() == old);
    }
}
