//! torchao's pickled weights are read as data, and any other pickle is refused.

use depute::Program;
use depute::ir::{DType, NodeKind, Tensor, Weight};
use depute_tests::hostile::{entries, read, stored, zipped};
use depute_tests::pickles::{pickle, saved_weight, with_pickle, with_saved_weight};
use depute_tests::{Case, lower, quantized, quantized_case, saved};

fn linears() -> &'static Case {
    quantized_case("tiny-int8-weights-pickled")
}

fn archive(case: &Case) -> &[u8] {
    case.files["model.pt2"].bytes().unwrap()
}

fn weights(program: &Program) -> Vec<&Weight> {
    let weights = program.graph().nodes().filter_map(|node| match &node.node().kind {
        NodeKind::Constant(weight) => Some(&**weight),
        _ => None,
    });
    weights.collect()
}

fn weight<'a>(program: &'a Program, name: &str) -> &'a Tensor {
    &weights(program).into_iter().find(|weight| weight.name == name).unwrap().tensor
}

fn address(tensor: &Tensor) -> *const u8 {
    tensor.storage().bytes().unwrap().as_ptr()
}

fn replaced(bytes: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let start = memchr::memmem::find(bytes, from).expect("the bytes to replace are not there");
    [&bytes[..start], to, &bytes[start + from.len()..]].concat()
}

/// The archive with a text replaced throughout its JSON.
fn with_json(archive: &[u8], from: &str, to: &str) -> Vec<u8> {
    let mut parts = entries(archive);
    for (_, bytes) in parts.iter_mut().filter(|(name, _)| name.ends_with(".json")) {
        *bytes = str::from_utf8(bytes).unwrap().replace(from, to).into_bytes();
    }
    zipped(&parts, stored())
}

#[track_caller]
fn assert_refused(archive: &[u8], cause: &str) {
    let message = read(archive).expect_err(cause).to_string();
    assert!(message.contains(cause) && message.contains("`layers.0.0.weight`"), "{message}");
}

#[test]
fn each_inner_tensor_is_a_plain_weight_of_the_same_module() {
    let program = linears().program();
    let described = |weight: &&Weight| format!("{} {}{:?}", weight.name, weight.tensor.dtype(), weight.tensor.shape());
    assert_eq!(
        weights(&program).iter().map(described).collect::<Vec<_>>(),
        [
            "layers.0.0.weight_qdata i8[53, 37]",
            "layers.0.0.weight_scale f32[53, 1]",
            "layers.0.0.weight_zero_point i8[53, 1]",
            "layers.0.0.bias f32[53]",
            "layers.0.2.weight_qdata i8[27, 53]",
            "layers.0.2.weight_scale f32[27, 1]",
            "layers.0.2.weight_zero_point i8[27, 1]",
        ]
    );
}

#[test]
fn no_value_is_copied_and_no_access_op_is_left() {
    let pickled: Vec<&Case> = quantized().iter().filter(|case| case.name.contains("pickled")).collect();
    assert!(pickled.len() > 10);
    for case in pickled {
        let program = case.program();
        assert!(!program.graph().nodes().any(|node| node.op().is_some_and(|op| op.name().contains("subclass"))));
        assert!(weights(&program).iter().any(|weight| weight.tensor.dtype() == DType::I8), "{}", case.name);
        let file = archive(case).as_ptr_range();
        assert!(weights(&program).iter().all(|weight| file.contains(&address(&weight.tensor))), "{}", case.name);
    }
}

#[test]
fn an_archive_that_was_compressed_again_is_read() {
    let deflated = stored().compression_method(zip::CompressionMethod::Deflated);
    linears().check(&read(&zipped(&entries(archive(linears())), deflated)).unwrap());
}

#[test]
fn a_tied_embedding_and_head_are_stored_once() {
    let program = quantized_case("tiny-tied-pickled").program();
    let table = weight(&program, "layers.0.weight_qdata");
    assert_eq!(address(table), address(weight(&program, "layers.1.weight_qdata")));
    let artifact = saved(&lower(&program, &["cpu:op=aten.tanh"]));
    assert_eq!(memchr::memmem::find_iter(&artifact, table.storage().bytes().unwrap()).count(), 1);
}

#[test]
fn equal_checksums_alone_do_not_tie_two_weights() {
    let case = quantized_case("tiny-tied-pickled");
    let program = case.program();
    let values = weight(&program, "layers.0.weight_qdata").storage().bytes().unwrap();
    let mut changed = values.to_vec();
    changed[1000] ^= 1;
    let program = read(&replaced(archive(case), values, &changed)).unwrap();
    let bytes_of = |name| weight(&program, name).storage().bytes().unwrap();
    assert!(bytes_of("layers.0.weight_qdata") == changed && bytes_of("layers.1.weight_qdata") == values);
}

#[test]
fn a_part_does_not_take_the_name_of_another_weight() {
    let program = read(&with_json(archive(linears()), "layers.0.0.bias", "layers.0.0.weight_scale")).unwrap();
    let mut written = Vec::new();
    depute::pt2::write(&program, &mut written).unwrap();
    linears().check(&read(&written).unwrap());
}

#[test]
fn any_other_class_or_function_is_refused_by_name() {
    let own = pickle(linears());
    let refused = [
        (b"cos\nsystem\n(S'true'\ntR.".to_vec(), "`os.system`"),
        (b"\x80\x04\x8c\x08builtins\x8c\x04eval\x93.".to_vec(), "`builtins.eval`"),
        (replaced(&own, b"collections\nOrderedDict", b"os\nsystem"), "`os.system`"),
        (replaced(&own, b"Int8Tensor", b"Float8Tensor"), "`torchao.quantization.Float8Tensor`"),
        (replaced(&own, b"torch\ndevice", b"torch\nload"), "`torch.load`"),
        (b"c\x1b[2J\nx\n.".to_vec(), "`\\u{1b}[2J.x`"),
    ];
    for (pickle, name) in refused {
        assert_refused(&with_pickle(linears(), &pickle), name);
    }
}

#[test]
fn a_pickle_that_says_something_else_is_refused_with_the_cause() {
    let own = pickle(linears());
    // The `qdata` has the offset 0 and the shape (53, 37), and is in the storage "0".
    let geometry = b"QK\x00K5K%\x86";
    let refused = [
        (own[..own.len() - 1].to_vec(), "cut short"),
        (b"\x80\x02K\x01.".to_vec(), "does not hold a quantized tensor"),
        (b"(ios\nsystem\n.".to_vec(), "the opcode 0x69"),
        (b"\x80\x02h\x07.".to_vec(), "a value that is not there"),
        (b"\x80\x02K\x01)R.".to_vec(), "no function"),
        (replaced(&own, geometry, b"QK\x01K5K%\x86"), "needs 1962 bytes"),
        (replaced(&own, geometry, b"QJ\xff\xff\xff\xffK5K%\x86"), "`qdata` is no plain tensor"),
        (replaced(&own, geometry, b"QK\x00K4K%\x86"), "is recorded as i8[53, 37]"),
        (replaced(&own, b"CharStorage", b"ByteStorage"), "is recorded as i8[53, 37]"),
        (replaced(&own, b"X\x01\x00\x00\x000", b"X\x01\x00\x00\x009"), "data/9 is missing"),
        (replaced(&own, b"qdata", b"other"), "has no `qdata`"),
        ([&own[..own.len() - 1], b"}b."].concat(), "neither a list nor a setting"),
    ];
    for (pickle, cause) in refused {
        assert_refused(&with_pickle(linears(), &pickle), cause);
    }
}

#[test]
fn a_saved_file_that_is_damaged_is_refused_with_the_cause() {
    let own = saved_weight(linears());
    let deflated = stored().compression_method(zip::CompressionMethod::Deflated);
    let refused = [
        (pickle(linears()), "no file of `torch.save`"),
        (replaced(&own, b"qdata", b"other"), "does not match its checksum"),
        (zipped(&entries(&own), deflated), "is compressed"),
        (zipped(&entries(&own)[1..], stored()), "data.pkl is missing"),
    ];
    for (file, cause) in refused {
        assert_refused(&with_saved_weight(linears(), &file), cause);
    }
}

#[test]
fn depth_sharing_and_cycles_cost_no_more_than_their_bytes() {
    let own = pickle(linears());
    let deep = [&b"N"[..], &b"\x85".repeat(60_000)].concat();
    // Each step makes a pair of the last value with itself, so a copy would have 2^10,000 leaves.
    let doubling = [&b"N"[..], &b"q\xffh\xff\x86".repeat(10_000)].concat();
    let cycle = b"}q\xffNh\xffs".to_vec();
    for attribute in [deep, doubling, cycle] {
        // As one more attribute of the subclass.
        let ending = [&b"\x88\x8c\x01x"[..], &attribute, b"ut"].concat();
        linears().check(&read(&with_pickle(linears(), &replaced(&own, b"\x88ut", &ending))).unwrap());
    }
    assert_refused(&with_pickle(linears(), &b"N".repeat(70_000)), "the limit is 64 KiB");
}

#[test]
fn an_op_on_the_whole_subclass_is_refused() {
    let operand = |name: &str| format!(r#""name": "self", "arg": {{"as_tensor": {{"name": "{name}"}}}}"#);
    let part = operand("access_subclass_inner_tensor_default_5");
    assert_refused(&with_json(archive(linears()), &part, &operand("p_layers_0_0_weight")), "is used as a whole");
}

#[test]
fn an_embedding_whose_scales_do_not_fit_is_refused() {
    let case = quantized_case("tiny-embedding-int8-pickled");
    // The scales' shape, (50, 1), becomes (49, 1) and (0, 1).
    for shape in [b"K1K\x01\x86", b"K\x00K\x01\x86"] {
        let error = read(&with_pickle(case, &replaced(&pickle(case), b"K2K\x01\x86", shape))).unwrap_err();
        assert!(error.to_string().contains("do not fit its shape"), "{error}");
    }
}

#[test]
fn a_weight_on_the_meta_device_has_parts_with_no_values() {
    let on_meta = |attribute: &[u8], dtype: &[u8], geometry: &[u8]| {
        let function = b"ctorch._utils\n_rebuild_meta_tensor_no_storage\n";
        [b"\x8c\x05", attribute, function, b"(ctorch\n", dtype, b"\n", geometry, b"\x89tR"].concat()
    };
    let pickle = [
        &b"ctorch._tensor\n_rebuild_from_type_v2\n(ctorch._utils\n_rebuild_meta_tensor_no_storage\n"[..],
        b"ctorchao.quantization\nInt8Tensor\n)}(",
        &on_meta(b"qdata", b"int8", b"K5K%\x86K%K\x01\x86"),
        &on_meta(b"scale", b"float32", b"K5K\x01\x86K\x01K\x01\x86"),
        b"utR.",
    ];
    let program = read(&with_pickle(linears(), &pickle.concat())).unwrap();
    assert!(weight(&program, "layers.0.0.weight_qdata").storage().is_absent());
}
