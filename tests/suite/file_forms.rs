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
        let own = entries_of(name);
        let deflated = stored().compression_method(zip::CompressionMethod::Deflated);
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

/// PyTorch ends even a small archive with zip64's records.
fn zipped_as_by_pytorch(entries: &Entries) -> Vec<u8> {
    let mut archive = zipped(entries, stored());
    let end = archive.split_off(archive.len() - 22);
    let field = |at: usize| u64::from(u32::from_le_bytes(end[at..at + 4].try_into().unwrap())).to_le_bytes();
    let count = (entries.len() as u64).to_le_bytes();
    let record = [&b"PK\x06\x06"[..], &44u64.to_le_bytes(), &[45, 0, 45, 0], &[0; 8], &count, &count];
    let locator = [&b"PK\x06\x07"[..], &[0; 4], &(archive.len() as u64).to_le_bytes(), &1u32.to_le_bytes()];
    [archive, record.concat(), [field(12), field(16)].concat(), locator.concat(), end].concat()
}

#[test]
fn an_archive_opens_whatever_it_was_called() {
    let name = "linear-sin-linear";
    let lengths = (1..=64).map(|length| "n".repeat(length));
    for root in lengths.chain(["models", "data", "extra", "modèle 1"].map(String::from)) {
        let archive = zipped_as_by_pytorch(&renamed(&entries_of(name), "model/", &format!("{root}/")));
        case(name).check(&read(&archive).unwrap_or_else(|error| panic!("{root}: {error}")));
    }
}

#[test]
fn extra_files_are_never_read_and_always_kept() {
    let name = "linear-sin-linear";
    let extras = renamed(&entries_of("identity"), "model/", "model/extra/");
    let extras_in = |archive: &[u8]| -> Entries {
        entries(archive).into_iter().filter(|(name, _)| name.starts_with("model/extra/")).collect()
    };
    for options in [stored(), stored().compression_method(zip::CompressionMethod::Deflated)] {
        let program = read(&zipped(&[extras.clone(), entries_of(name)].concat(), options)).unwrap();
        case(name).check(&program);
        let mut written = Vec::new();
        depute::pt2::write(&depute::ir::passes::to_core_aten(&program).unwrap(), &mut written).unwrap();
        assert!(extras_in(&written) == extras);
    }
}

#[test]
fn a_damaged_extra_file_matters_only_when_it_is_copied() {
    let notes = ("model/extra/notes".to_owned(), b"the user's notes".to_vec());
    let mut archive = zipped(&[entries_of("identity"), vec![notes]].concat(), stored());
    let at = memchr::memmem::find(&archive, b"the user's notes").unwrap();
    archive[at] = b'T';
    let error = depute::pt2::write(&read(&archive).unwrap(), &mut Vec::new()).unwrap_err().to_string();
    assert!(error.contains("the extra file `notes` is damaged"), "{error}");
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
