//! Real inputs of each kind, and seeded damage to them.

use depute::ir::{Arg, Program};
use depute::lower::{Mode, to_backends};
use depute::{Backends, Plan, Target};

use crate::hostile::unzipped;
use crate::{cases, fixture, lower, pickles, quantized, saved};

/// Beyond this an input is slow to try, and seldom holds anything that a smaller one does not.
const LARGEST_SEED: usize = 48_000;
const AWKWARD_NUMBERS: [&str; 16] = [
    "0",
    "0",
    "1",
    "1",
    "2",
    "3",
    "4",
    "7",
    "-1",
    "-2",
    "65",
    "100000",
    "4294967296",
    "4611686018427387904",
    "9223372036854775807",
    "-9223372036854775808",
];

/// The text with no metadata, no inferable type and inputs for weights, so that a change spreads instead of being
/// refused.
fn bare_text(program: &Program) -> String {
    let line = |line: &str| {
        let line =
            [" source_fn(", " module("].iter().fold(line, |line, start| line.split(start).next().unwrap_or(line));
        match (line.split_once(" = "), line.rsplit_once(" : ")) {
            (Some((name, rest)), Some((_, val))) if rest.starts_with("parameter") || rest.starts_with("buffer") => {
                format!("{name} = input : {val}\n")
            }
            (Some((_, rest)), Some((call, _))) if rest.starts_with("aten.") || rest.starts_with("getitem") => {
                format!("{call}\n")
            }
            _ => format!("{line}\n"),
        }
    };
    program.to_string().lines().map(line).collect()
}

/// One sample of each op that the conformance kit covers.
fn op_samples() -> Vec<Program> {
    let mut seen = std::collections::BTreeSet::new();
    let mut samples = depute_conformance::samples();
    let form = |node: depute::ir::NodeView<'_>| {
        Some((
            node.op()?.name().to_owned(),
            node.args()?.values().iter().filter(|arg| matches!(arg, Arg::None)).count(),
        ))
    };
    samples.retain(|sample| seen.insert(sample.graph().nodes().filter_map(form).collect::<Vec<_>>()));
    samples
}

/// Whole inputs for the [reader](crate::hostile::READERS) of this name.
pub fn seeds(kind: &str) -> Vec<Vec<u8>> {
    let archives = || cases().iter().chain(quantized()).map(|case| case.files["model.pt2"].bytes().unwrap());
    let programs = || cases().iter().filter(|case| !case.name.ends_with(".strict")).map(|case| case.program());
    let quantized_programs = || quantized().iter().map(|case| case.program());
    let mut seeds: Vec<Vec<u8>> = match kind {
        "archive" => archives().map(unzipped).chain(archives().step_by(8).map(<[u8]>::to_vec)).collect(),
        "pickle" => {
            let pickled = quantized().iter().filter(|case| case.name.contains("pickled"));
            pickled.flat_map(|case| [pickles::pickle(case), pickles::saved_weight(case)]).collect()
        }
        "artifact" => programs()
            .flat_map(|program| [&[][..], &["cpu"], &["cuda"]].map(|targets| saved(&lower(&program, targets))))
            .chain(quantized_programs().map(|program| saved(&lower(&program, &["cpu"]))))
            .collect(),
        "text" => programs()
            .chain(quantized_programs())
            .chain(op_samples())
            .map(|program| bare_text(&program).into())
            .collect(),
        "tensors" => {
            let given =
                cases().iter().step_by(9).map(|case| case.files["input-0.safetensors"].bytes().unwrap().to_vec());
            given
                .chain(
                    ["plain", "compressed"].map(|name| std::fs::read(fixture(&format!("arrays/{name}.npz"))).unwrap()),
                )
                .collect()
        }
        _ => {
            let program: Program = "%x = input : f32[4, 4]  %a = aten.sin.default(%x)  return (%a)".parse().unwrap();
            let cpu = Target::parse("cpu").unwrap().partitioner(&Backends::default()).unwrap();
            let plan =
                serde_json::to_string(&Plan::of(&to_backends(&program, &[&cpu], Mode::DRY_RUN).unwrap().1)).unwrap();
            let target =
                "cpu:op=aten::sin,mm:except_module=a.*:min_nodes=1:max_regions=2:max_weight_mb=0.5:regions=connected";
            let profile = include_str!("../../backends/cuda/profiles/h100.json");
            [
                &*plan,
                profile,
                target,
                "cuda:option=tf32=true:source_fn=nn.Linear",
                "auto:backend=cuda:memory_mb=3",
                "2x2x2",
                "S1,R",
            ]
            .map(Vec::from)
            .into()
        }
    };
    seeds.retain(|seed| seed.len() <= LARGEST_SEED);
    seeds
}

/// Makes a few changes: a number, a list's item, a word or a byte, or a truncation.
pub fn damaged(bytes: &[u8], seed: u64) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..random.usize(1..=3) {
        let runs = |is_part: fn(&u8) -> bool| {
            let starts = (0..bytes.len())
                .filter(|at| is_part(&bytes[*at]) && (*at == 0 || b" [(,=:\"".contains(&bytes[at - 1])));
            starts
                .map(|start| start..start + bytes[start..].iter().take_while(|byte| is_part(byte)).count())
                .collect::<Vec<_>>()
        };
        let is_binary = matches!(bytes[..], [0x80 | 0x89, ..] | [b'P', b'K', ..]);
        let at = random.usize(..bytes.len().max(1));
        let (range, new) = match random.u8(..20) {
            _ if bytes.is_empty() => break,
            0 => (Some(at..bytes.len()), Vec::new()),
            1 => (Some(at..at + 1), vec![random.u8(..)]),
            _ if is_binary => {
                (Some(at..at + 1), vec![[0, 1, 2, 3, bytes[at] ^ 1, bytes[at].wrapping_add(2), 250][random.usize(..7)]])
            }
            2..=13 => (
                random.choice(runs(|byte| byte.is_ascii_digit() || *byte == b'-')),
                AWKWARD_NUMBERS[random.usize(..16)].into(),
            ),
            choice => {
                let words = runs(|byte| byte.is_ascii_alphanumeric() || b"%_.-".contains(byte));
                let Some(word) = random.choice(words.clone()) else { continue };
                let Some(other) = random.choice(words) else { continue };
                match choice {
                    14..=16 => (Some(word), bytes[other].to_vec()),
                    17 => (Some(word.clone()), [&bytes[word.clone()], b", ", &bytes[word]].concat()),
                    _ => (Some(word.start..word.end + usize::from(bytes.get(word.end) == Some(&b','))), Vec::new()),
                }
            }
        };
        range.into_iter().for_each(|range| drop(bytes.splice(range, new.clone())));
    }
    bytes
}
