//! `depute.h` is generated. It is promised, so a change to it may only add.

use std::path::Path;

const SOURCES: [&str; 2] = ["toolchain/c/src/lib.rs", "core/abi/src/types/mod.rs"];

#[test]
fn the_header_is_what_the_source_generates() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let config = cbindgen::Config::from_file(root.join("toolchain/c/cbindgen.toml")).unwrap();
    let builder = SOURCES.iter().fold(cbindgen::Builder::new(), |builder, source| builder.with_src(root.join(source)));
    let mut generated = Vec::new();
    builder.with_config(config).generate().unwrap().write(&mut generated);

    let header = root.join("toolchain/c/include/depute.h");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(std::fs::read(header).unwrap() == generated, "it is stale; run this test with UPDATE_DOCS=1");
}
