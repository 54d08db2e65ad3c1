//! The forms in which ordinary files arrive.

use depute::{Plan, Tensor, tensor_file};
use depute_tests::hostile::{entries, read, stored, zipped};
use depute_tests::{case, fixture, lower, unpack};

type Entries = Vec<(String, Vec<u8>)>;

fn entries_of(name: &str) -> Entries {
    entries(case(name).files["model.pt2"].bytes().unwrap())
}

fn renamed(entries: &Entries, from: &str, to: &str) -> Entries {
    entries.iter().map(|(name, bytes)| (name.replacen(from, to, 1), bytes.clone())).collect()
}

fn edited(entries: &Entries, from: &str, to: &str) -> Entries {
    let edit = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace(from, to).into_bytes();
    let edited: Entries = entries
        .iter()
        .map(|(name, bytes)| (name.clone(), if name.ends_with(".json") { edit(bytes) } else { bytes.clone() }))
        .collect();
    assert!(edited != *entries, "{from} is not there");
    edited
}

#[test]
fn an_archive_is_read_however_it_was_zipped_or_saved() {
    for name in ["linear-sin-linear", "weights-that-are-views", "tied-weights"] {
        let (own, deflated) = (entries_of(name), stored().compression_method(zip::CompressionMethod::Deflated));
        let twins = own
            .iter()
            .map(|(name, _)| name.rsplit_once('/').unwrap())
            .map(|(folder, file)| (format!("__MACOSX/{folder}/._{file}"), b"\0\x05\x16\x07".to_vec()));
        let from_macos: Entries = twins
            .chain([("model/".into(), Vec::new()), ("model/.DS_Store".into(), vec![0; 8])])
            .chain(own.clone())
            .collect();
        let another: Entries = renamed(&entries_of("identity"), "/model.json", "/another.json")
            .into_iter()
            .filter(|(name, _)| name.contains("another"))
            .collect();
        for archive in [
            zipped(&own, deflated),
            zipped(&own, stored().large_file(true)),
            zipped(&from_macos, deflated),
            zipped(&renamed(&own, "model/", "Ünïcode folder/my model (1)/"), stored()),
            zipped(&renamed(&own, "model/", ""), stored()),
            zipped(&edited(&own, r#""type": "cpu", "index": null"#, r#""type": "cuda", "index": 0"#), stored()),
            zipped(&[another, own.clone()].concat(), stored()),
        ] {
            case(name).check(&lower(&read(&archive).unwrap(), &["cpu"]));
        }
    }
}

#[test]
fn archives_of_older_releases_give_their_answers() {
    for case in ["torch-2.9.tar.xz", "torch-2.12.tar.xz"].into_iter().flat_map(unpack) {
        case.check(&lower(&case.program(), &["cpu"]));
    }
}

#[test]
fn another_kind_of_file_is_named_with_the_way_out() {
    let refusal = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
    for (file, cause) in [
        ("checkpoint.pt", "checkpoint from `torch.save`"),
        ("legacy-checkpoint.pt", "old `torch.save` checkpoint"),
        ("torchscript.pt", "TorchScript"),
        ("model.onnx", "ONNX"),
    ] {
        let message = refusal(&std::fs::read(fixture("foreign").join(file)).unwrap());
        assert!(message.contains(cause) && message.contains("torch.export.save(torch.export.export("), "{message}");
    }
    assert!(refusal(&std::fs::read(fixture("foreign/torch-2.8.pt2")).unwrap()).contains("torch 2.8"));
    assert!(refusal(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n").contains("git lfs pull"));
    let later = refusal(&zipped(&edited(&entries_of("identity"), r#""major": 8"#, r#""major": 9"#), stored()));
    assert!(later.contains("torch 2.15") && later.contains("too new"), "{later}");
}

#[test]
fn a_changed_graph_does_not_match_its_checksum() {
    let mut archive = case("linear-sin-linear").files["model.pt2"].bytes().unwrap().to_vec();
    let at = memchr::memmem::find(&archive, b"aten.sin.default").unwrap();
    archive[at + 5..at + 8].copy_from_slice(b"cos");
    assert!(read(&archive).unwrap_err().to_string().contains("does not match its checksum"));
}

#[test]
fn numpy_arrays_are_read_in_any_order_and_never_unpickled() {
    let arrays = tensor_file::read(fixture("arrays/compressed.npz")).unwrap();
    let describe = |(name, tensor): &(String, Tensor)| {
        let values: Vec<i64> = tensor.to_vec().unwrap();
        assert_eq!(values, Vec::from_iter(0..values.len() as i64), "{name}");
        format!("{name} {}", tensor.tensor_type())
    };
    let expected =
        ["big_endian f64[3]", "columns_first i64[2, 3, 4]", "empty i32[0, 2]", "flags bool[2]", "scalar f16[]"];
    assert_eq!(arrays.iter().map(describe).collect::<Vec<_>>(), expected);
    assert_eq!(describe(&tensor_file::read(fixture("arrays/plain.npz")).unwrap()[0]), "x f32[4, 4]");
    assert!(tensor_file::read(fixture("arrays/pickled.npz")).unwrap_err().to_string().contains("unsupported dtype |O"));
}

#[test]
fn plans_and_profiles_saved_on_windows_read_the_same() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let plan = "{\"version\": 1,\n\"steps\": [{\"backend\": \"cpu\", \"regions\": [[\"sin\"]]}]}\n";
    let reads = |text: &str, read: &dyn Fn(&str) -> String| {
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let wide = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
        let forms = [text.into(), marked.clone().into_bytes(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)];
        let all = forms
            .map(|bytes: Vec<u8>| std::fs::write(&file, bytes).map(|()| read(file.path().to_str().unwrap())).unwrap());
        assert!(all.iter().all(|own| *own == all[0]));
    };
    reads(plan, &|path| format!("{:?}", Plan::load(path).unwrap()));
    reads(include_str!("../../backends/cuda/profiles/t4.json"), &|path| {
        format!("{:?}", depute::device_profile(path).unwrap())
    });
}

#[test]
fn selectors_forgive_spaces_and_short_names() {
    for target in [
        " CPU : source_fn = nn.Linear ",
        "cpu:source-fn=Linear, torch.nn.Linear",
        "cpu:module= a , b",
        "cpu:op=aten::linear",
    ] {
        assert_eq!(lower(&case("linear-sin-linear").program(), &[target]).graph().delegates().len(), 2, "{target}");
    }
}
