use std::collections::BTreeMap;
use std::fmt::Write;

use depute::ir::Op;
use depute::ir::ops::Kind;

const INTRODUCTION: &str = "# Operators

This page is generated from the op table: `UPDATE_DOCS=1 cargo test operator_page`.
[Reading PyTorch's programs](programs.md) says what happens to an op that is not here.

A name stands for `aten.NAME`, with its overloads in brackets unless it has only the default one. Core ATen overloads
are in bold. In-place (`add_`) and `out=` forms are read as the functional op.
";

fn page() -> String {
    let mut kinds: BTreeMap<Kind, BTreeMap<&str, Vec<String>>> = BTreeMap::new();
    for op in Op::all() {
        let name = op.name().strip_prefix("aten.").unwrap_or(op.name());
        let (family, overload) =
            name.rsplit_once('.').filter(|_| op.kind() != Kind::Control).unwrap_or((name, "default"));
        let overload = if op.is_core() { format!("**{overload}**") } else { overload.to_owned() };
        kinds.entry(op.kind()).or_default().entry(family).or_default().push(overload);
    }
    let mut page = INTRODUCTION.to_owned();
    for (kind, families) in kinds {
        writeln!(page, "\n## {kind:?}\n").unwrap();
        let entries = families.iter().map(|(family, overloads)| match overloads.join(", ").as_str() {
            "default" => format!("`{family}`"),
            "**default**" => format!("**`{family}`**"),
            listed => format!("`{family}` ({listed})"),
        });
        entries.collect::<Vec<_>>().chunks(4).for_each(|line| writeln!(page, "{}", line.join(" · ")).unwrap());
    }
    page
}

#[test]
fn operator_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operators.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, page()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap().replace('\r', "") == page(),
        "run `UPDATE_DOCS=1 cargo test operator_page`"
    );
}

#[test]
fn every_schema_is_well_formed() {
    for op in Op::all() {
        assert!(
            Op::find(op.name()).is_some_and(|found| found.name() == op.name()) && !op.schema().parameters().is_empty(),
            "{op:?}"
        );
        for parameter in op.schema().parameters() {
            assert!(
                parameter.name().chars().all(|character| character.is_alphanumeric() || character == '_'),
                "{op:?}"
            );
        }
    }
}
