//! What a user might do with a stranger's file. Each function may fail, but must not panic, hang or read out of bounds.
//!
//! The fuzzer in `tests/fuzz` and the seeded tests both call these.

use std::io::{Cursor, Read, Write};

use depute::explain::Explanation;
use depute::ir::{Buffer, Graph, Storage, passes};
use depute::lower::{DeviceProfile, Mode, to_backends};
use depute::sharding::{Mesh, Placements, Request};
use depute::{Backends, Plan, Program, Target, tensor_file, verify};
use once_cell::sync::Lazy;

use crate::{pickles, quantized_case};

type Attempt = Result<(), depute::Error>;
/// Takes some bytes as one kind of file.
pub type FileReader = fn(&[u8]) -> Attempt;

/// Each kind of input by name.
pub const READERS: [(&str, FileReader); 6] = [
    ("archive", archive),
    ("pickle", pickle),
    ("artifact", artifact),
    ("text", text),
    ("tensors", tensors),
    ("settings", settings),
];

const SEPARATOR: &[u8] = b"\n--entry--\n";
/// A program may rightly take any time or memory that it asks for, so only small ones are run.
const MOST_WORK: u64 = 1 << 19;

static BACKENDS: Lazy<Backends> = Lazy::new(Backends::default);
static SMALL: Lazy<Program> = Lazy::new(|| {
    "%x = input : f32[4, 4]  %a = aten.sin.default(%x)  %b = aten.mm.default(%a, %x)  return (%b)".parse().unwrap()
});

/// An archive's entries one after another, so that changing the length of one does not break the zip file.
pub fn unzipped(archive: &[u8]) -> Vec<u8> {
    let mut parts = entries(archive);
    parts.retain(|(name, _)| !name.contains("sample_inputs"));
    parts.iter().map(|(name, bytes)| [name.as_bytes(), b"\n", bytes].concat()).collect::<Vec<_>>().join(SEPARATOR)
}

/// The name and contents of each entry of a zip file.
pub fn entries(archive: &[u8]) -> Vec<(String, Vec<u8>)> {
    let mut zip = depute::pt2::open_zip(Cursor::new(archive)).unwrap();
    let count = zip.len();
    let read = |index| {
        let mut entry = zip.by_index(index).unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        (entry.name().unwrap().into_owned(), bytes)
    };
    (0..count).map(read).collect()
}

/// A zip file of these entries. Of two with one name, the first is kept.
pub fn zipped(entries: &[(String, Vec<u8>)], options: zip::write::SimpleFileOptions) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        if zip.start_file(name, options).is_ok() {
            zip.write_all(bytes).unwrap();
        }
    }
    zip.finish().unwrap().into_inner()
}

/// Entries that are stored as they are.
pub fn stored() -> zip::write::SimpleFileOptions {
    zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored)
}

/// Reads a `.pt2` archive or an artifact.
pub fn read(bytes: &[u8]) -> Result<Program, depute::Error> {
    depute::from_storage(&Storage::new(Buffer::copy_of(bytes)?))
}

/// Takes a zip file, or what [`unzipped`] gives.
fn archive(bytes: &[u8]) -> Attempt {
    if bytes.starts_with(b"PK") {
        return exercise(&read(bytes)?);
    }
    let mut parts = Vec::new();
    let mut start = 0;
    for end in memchr::memmem::find_iter(bytes, SEPARATOR).chain([bytes.len()]) {
        let mut halves = bytes[start..end].splitn(2, |byte| *byte == b'\n');
        let name = String::from_utf8_lossy(halves.next().unwrap_or_default()).chars().take(200).collect();
        parts.push((name, halves.next().unwrap_or_default().to_vec()));
        start = end + SEPARATOR.len();
    }
    exercise(&read(&zipped(&parts, stored()))?)
}

/// Takes a quantized weight's `torch.save` file or its pickle, and reads it in an archive whose graph fits its class.
fn pickle(bytes: &[u8]) -> Attempt {
    let is_intx = memchr::memmem::find(bytes, b"IntxUnpacked").is_some();
    let case = quantized_case(if is_intx { "tiny-embedding-int4-pickled" } else { "tiny-int8-weights-pickled" });
    let put_in = if bytes.starts_with(b"PK") { pickles::with_saved_weight } else { pickles::with_pickle };
    exercise(&read(&put_in(case, bytes))?)
}

/// The checksum is put right first, as it would be in a file that was made to do harm.
fn artifact(bytes: &[u8]) -> Attempt {
    let mut bytes = bytes.to_vec();
    if let Some((header, rest)) = bytes.split_first_chunk_mut::<32>()
        && let Some(description) = rest.get(..u64::from_le_bytes(header.as_chunks().0[2]) as usize)
    {
        header[24..].copy_from_slice(&xxhash_rust::xxh3::xxh3_64(description).to_le_bytes());
    }
    exercise(&read(&bytes)?)
}

fn text(bytes: &[u8]) -> Attempt {
    exercise(&String::from_utf8_lossy(bytes).parse()?)
}

fn tensors(bytes: &[u8]) -> Attempt {
    let named = tensor_file::decode(bytes)?;
    let named = tensor_file::borrow(&named)?;
    BACKENDS.runtime().load(&SMALL)?.session()?.run(&depute::runtime::arrange(&SMALL, &named)?)?;
    Ok(())
}

/// Takes a plan, a device profile, a mesh, placements or a target.
fn settings(bytes: &[u8]) -> Attempt {
    let text = String::from_utf8_lossy(bytes);
    let mut request = Request::new("2".parse().unwrap(), depute::device_profile("cpu")?);
    if let Ok(plan) = serde_json::from_str::<Plan>(&text) {
        return plan.replay(&SMALL, &BACKENDS, Mode::default()).map(drop);
    } else if let Ok(profile) = DeviceProfile::from_json(&text) {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(bytes)?;
        route(&SMALL, &format!("auto:profile={}", file.path().display()), Mode::default())?;
        request = Request::new(request.mesh, profile);
    } else if let Ok(mesh) = text.parse::<Mesh>() {
        request = Request::new(mesh, request.profile);
    } else if let Ok(placements) = text.parse::<Placements>() {
        request.pins.push(("x".into(), placements));
    } else if !text.contains("profile") {
        // A profile is a path, and the fuzzer must open no file of this machine's.
        return route(&SMALL, &text, Mode::default()).map(drop);
    }
    depute::sharding::plan(&SMALL, &request)?.program_of(0)?;
    Ok(())
}

fn route(program: &Program, target: &str, mode: Mode) -> Result<Program, depute::Error> {
    let partitioners = Target::parse(target)?.partitioners(&BACKENDS)?;
    let (lowered, reports) = to_backends(program, &partitioners.iter().map(|own| &**own).collect::<Vec<_>>(), mode)?;
    drop(Explanation::new(&lowered, &reports).to_string());
    Ok(lowered)
}

fn work(graph: &Graph) -> u64 {
    let mut total = 0u64;
    graph.walk(&mut |node| {
        let mut add = |amount: u64| total = total.saturating_add(amount);
        let mut inspect = |part: depute::ir::NodeView<'_>| {
            // A size of zero is counted as one, since the other dims may still be looped over.
            let elements = |shape: &[depute::ir::Dim]| {
                shape.iter().fold(1u64, |count, size| count.saturating_mul(size.typical().max(1)))
            };
            part.val.tensors().iter().for_each(|tensor| add(elements(&tensor.shape)));
            add(if part.is("higher_order.while_loop") || !part.defines().is_empty() && part.tensor().is_none() {
                u64::MAX
            } else {
                part.flops()
            });
        };
        if node.op().is_some() {
            node.for_each_part(&mut inspect)
        } else {
            inspect(node)
        }
        let inner =
            node.as_delegate().and_then(|delegate| depute::runtime::artifact::embedded::read(&delegate.compiled).ok());
        add(inner.map_or(0, |inner| work(inner.graph())));
    });
    total
}

fn run(program: &Program) -> Attempt {
    let module = BACKENDS.runtime().load(program)?;
    let inputs = verify::generated_inputs(program)?;
    module.session()?.run(&inputs.iter().map(|input| input.as_ref()).collect::<Result<Vec<_>, _>>()?)?;
    Ok(())
}

/// Every command's work on one program. It gives the first error.
fn exercise(program: &Program) -> Attempt {
    drop(format!("{program:#}").parse::<Program>());
    let is_small = work(program.graph()) < MOST_WORK;
    let request = Request::new("2".parse().unwrap(), depute::device_profile("cpu")?);
    let lower = |target| {
        let lowered = route(program, target, if is_small { Mode::default() } else { Mode::DRY_RUN })?;
        if is_small {
            depute::runtime::artifact::Artifact::new(&lowered)?.write(&mut std::io::sink())?;
        }
        if is_small && target == "cpu" { run(&lowered) } else { Ok(()) }
    };
    let write =
        |program: &Program| if is_small { Ok(depute::pt2::write(program, &mut std::io::sink())?) } else { Ok(()) };
    let write_pte = |program: &Program| {
        let lowered = route(program, "xnnpack", Mode::default())?;
        Ok(depute::pte::Pte::new([("forward", &lowered)])?.write(&mut std::io::sink())?)
    };
    let outcomes = [
        if is_small { run(program) } else { Ok(()) },
        lower("cpu"),
        lower("cuda"),
        if is_small { write_pte(program) } else { Ok(()) },
        route(program, "auto:profile=t4", Mode::DRY_RUN).map(drop),
        passes::to_core_aten(program).map_err(Into::into).and_then(|core| write(&core)),
        depute::split_module(program, |node| node.id().index() / 3).map_err(Into::into).and_then(|split| write(&split)),
        depute::sharding::plan(program, &request)
            .and_then(|plan| if is_small { plan.program_of(1).map(drop) } else { Ok(()) })
            .map_err(Into::into),
    ];
    // A backend's panic comes back as an error, and an earlier refusal must not hide it.
    for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
        assert!(!error.to_string().contains("panicked"), "{error}");
    }
    outcomes.into_iter().collect()
}
