//! Cases with PyTorch's own answers, and what the tests do with them. `corpus/` holds the scripts that make them.

pub mod hostile;
pub mod layers;
pub mod mutation;
pub mod pickles;
mod tolerance;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use depute::ir::{Buffer, Storage};
use depute::runtime::artifact::{self, Artifact};
use depute::runtime::{Runtime, Session};
use depute::{Backends, Program, Target, Tensor, tensor_file};
use once_cell::sync::Lazy;

use tolerance::assert_above_noise;
pub use tolerance::assert_close;

/// A model with the inputs of some calls and eager PyTorch's outputs.
pub struct Case {
    /// The folder's name.
    pub name: String,
    /// Each file's contents by its name.
    pub files: BTreeMap<String, Storage>,
}

static CASES: Lazy<Vec<Case>> = Lazy::new(|| ["shapes.tar.xz", "edges.tar.xz"].into_iter().flat_map(unpack).collect());

/// The path of something in `tests/cases`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("cases").join(name)
}

/// The cases of an archive in `tests/cases`.
pub fn unpack(archive: &str) -> Vec<Case> {
    let mut tar = Vec::new();
    let mut cases = BTreeMap::<String, BTreeMap<_, _>>::new();
    lzma_rs::xz_decompress(&mut &std::fs::read(fixture(archive)).unwrap()[..], &mut tar).unwrap();
    for mut entry in tar::Archive::new(&tar[..]).entries().unwrap().map(Result::unwrap).filter(|entry| entry.size() > 0)
    {
        let path = entry.path().unwrap().into_owned();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        let [case, file] =
            [path.parent().unwrap(), &path].map(|path| path.file_name().unwrap().to_str().unwrap().to_owned());
        cases.entry(case).or_default().insert(file, Storage::new(Buffer::copy_of(&bytes).unwrap()));
    }
    cases.into_iter().map(|(name, files)| Case { name, files }).collect()
}

/// Every stored case.
pub fn cases() -> &'static [Case] {
    &CASES
}

/// The cases at the corners of PyTorch's arithmetic. Those named `exact...` need exact arithmetic.
pub fn corners() -> &'static [Case] {
    static CORNERS: Lazy<Vec<Case>> = Lazy::new(|| unpack("corners.tar.xz"));
    &CORNERS
}

/// The cases of whole families of ops, such as the complex ones.
pub fn families() -> &'static [Case] {
    static FAMILIES: Lazy<Vec<Case>> = Lazy::new(|| unpack("families.tar.xz"));
    &FAMILIES
}

/// The tiny models of every quantization flow.
pub fn quantized() -> &'static [Case] {
    static QUANTIZED: Lazy<Vec<Case>> = Lazy::new(|| unpack("quantized.tar.xz"));
    &QUANTIZED
}

/// The quantized case of this name.
pub fn quantized_case(name: &str) -> &'static Case {
    quantized().iter().find(|case| case.name == name).unwrap_or_else(|| panic!("there is no case {name}"))
}

/// The case of this name.
pub fn case(name: &str) -> &'static Case {
    cases().iter().find(|case| case.name == name).unwrap_or_else(|| panic!("there is no case {name}"))
}

/// The default, the decomposed and the strict export of one model.
pub fn every_export(name: &str) -> [&'static Case; 3] {
    ["", ".core", ".strict"].map(|suffix| case(&format!("{name}{suffix}")))
}

/// The program after one `to_backend` call for each target.
pub fn lower(program: &Program, targets: &[&str]) -> Program {
    targets.iter().fold(program.clone(), |program, target| {
        let partitioner = Target::parse(target).unwrap().partitioner(&Backends::default()).unwrap();
        depute::to_backend(&program, &partitioner).unwrap().program
    })
}

/// The program's artifact.
pub fn saved(program: &Program) -> Vec<u8> {
    let mut bytes = Vec::new();
    Artifact::new(program).unwrap().write(&mut bytes).unwrap();
    bytes
}

/// The program after a trip through an artifact.
pub fn reloaded(program: &Program) -> Program {
    artifact::read(&Storage::new(Buffer::copy_of(&saved(program)).unwrap())).unwrap()
}

/// A single-threaded session on the built-in backends.
pub fn session(program: &Program) -> Session {
    Backends::default().runtime().load(program).unwrap().session().unwrap()
}

/// Calls a session on inputs in order.
pub fn run(session: &mut Session, inputs: &[Tensor]) -> Result<Vec<Tensor>, depute::runtime::Error> {
    session.run(&inputs.iter().map(|input| input.as_ref().unwrap()).collect::<Vec<_>>())?.to_tensors()
}

impl Case {
    /// The exported program.
    pub fn program(&self) -> Program {
        depute::from_storage(&self.files["model.pt2"]).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    /// The inputs of each call, in the order that `program` takes them.
    pub fn inputs(&self, program: &Program) -> Vec<Vec<Tensor>> {
        let arrange = |named: BTreeMap<String, Tensor>| {
            program.graph().inputs().map(|input| named[&*input.name].clone()).collect()
        };
        self.tensors("input").map(arrange).collect()
    }

    /// PyTorch's outputs of each call, in order.
    pub fn expected(&self) -> Vec<Vec<Tensor>> {
        let in_order =
            |named: BTreeMap<String, Tensor>| (0..named.len()).map(|at| named[&at.to_string()].clone()).collect();
        self.tensors("expected").map(in_order).collect()
    }

    fn tensors(&self, role: &str) -> impl Iterator<Item = BTreeMap<String, Tensor>> {
        let files = (0..).map_while(move |call| self.files.get(&format!("{role}-{call}.safetensors")));
        files.map(|file| tensor_file::decode(file.bytes().unwrap()).unwrap().into_iter().collect())
    }

    /// The signal-to-noise ratio that an output must reach, if it is judged by that and not element by element.
    pub fn least_decibels(&self, output: usize) -> Option<f64> {
        let text = self.files.get("tolerance.json")?.bytes().unwrap();
        let tolerance: serde_json::Value = serde_json::from_slice(text).unwrap();
        tolerance["least_db"][output.to_string()].as_f64()
    }

    /// Panics unless `program` gives PyTorch's answers on the built-in backends.
    pub fn check(&self, program: &Program) {
        self.check_on(Backends::default().runtime(), 1, program);
    }

    /// Panics unless `program` gives PyTorch's answers, call after call in one session.
    pub fn check_on(&self, runtime: &Runtime, threads: usize, program: &Program) {
        let mut session = runtime.load(program).and_then(|module| module.session_with_threads(threads)).unwrap();
        for (call, (inputs, expected)) in self.inputs(program).iter().zip(self.expected()).enumerate() {
            let outputs =
                run(&mut session, inputs).unwrap_or_else(|error| panic!("{}, call {call}: {error}", self.name));
            assert_eq!(outputs.len(), expected.len(), "{}", self.name);
            for (position, output) in outputs.iter().enumerate() {
                let context = format!("{}, call {call}, output {position}", self.name);
                match self.least_decibels(position) {
                    Some(least_db) => assert_above_noise(output, &expected[position], least_db, &context),
                    None => assert_close(output.as_ref().unwrap(), expected[position].as_ref().unwrap(), &context),
                }
            }
        }
    }
}
