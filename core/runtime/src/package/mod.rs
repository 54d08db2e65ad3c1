//! Several programs as the methods of one model.

mod state;
mod weights;

use depute_ir::{MappedFiles, Program};

use crate::{Error, Result};

/// Programs with names, such as a language model's `prefill` and `decode`. Immutable, and cheap to clone.
///
/// Weights with equal bytes are held once. A buffer that any method writes is one piece of state for all that name it.
/// So put the programs together first, and lower them afterwards, with [`try_map`](Self::try_map).
///
/// ```
/// use depute_ir::{DType, Program, Tensor};
/// use depute_runtime::{Package, Runtime};
///
/// let total = r#"%total = buffer "total" [0.0] : f32[1]"#;
/// let add = format!("{total}  %x = input : f32[1]  %sum = aten.add.Tensor(%total, %x)  write %total <- %sum  return
/// ()"); let read = format!("{total}  return (%total)");
/// let package = Package::new([("add", add.parse::<Program>()?), ("read", read.parse()?)])?;
///
/// let mut session = Runtime::new().load_package(&package)?.session()?;
/// let x = Tensor::from_values(DType::F32, &[1], &[2.5])?;
/// session.run_method("add", &[x.as_ref()?])?;
/// assert_eq!(session.run_method("read", &[])?.to_tensors()?[0].to_vec::<f64>()?, [2.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Package {
    /// Never empty.
    methods: Vec<(String, Program)>,
}

impl Package {
    /// The name of a lone program.
    pub const FORWARD: &str = "forward";

    /// Fails if there is no method, if two have one name, or if buffers of one name differ in their shape, their dtype
    /// or their first value.
    pub fn new<N: Into<String>>(methods: impl IntoIterator<Item = (N, Program)>) -> Result<Package> {
        let mut package =
            Package::as_stored(methods.into_iter().map(|(name, program)| (name.into(), program)).collect())?;
        if package.methods.len() == 1 {
            return Ok(package);
        }
        package.mapped_files().reading(|| {
            state::link(&mut package.methods)?;
            package.with_shared_weights()
        })
    }

    /// For methods that were put together before. Their weights are not touched.
    pub(crate) fn as_stored(methods: Vec<(String, Program)>) -> Result<Package> {
        let mut names = hashbrown::HashSet::new();
        for (name, _) in &methods {
            if name.is_empty() {
                return Err(Error::Methods("a method needs a name".into()));
            }
            if !names.insert(name) {
                return Err(Error::Methods(format!("there are two methods `{name}`")));
            }
        }
        if methods.is_empty() {
            return Err(Error::Methods("there must be at least one method".into()));
        }
        drop(names);
        Ok(Package { methods })
    }

    pub(crate) fn with_shared_weights(&self) -> Result<Package> {
        Ok(Package { methods: weights::share(&self.methods, &self.mapped_files())? })
    }

    /// Each method with its name, in the order in which they were given.
    pub fn methods(&self) -> impl ExactSizeIterator<Item = (&str, &Program)> {
        self.methods.iter().map(|(name, program)| (name.as_str(), program))
    }

    /// The method of this name. The error lists those that there are.
    pub fn method(&self, name: &str) -> Result<&Program> {
        Ok(self.program(self.position(name)?))
    }

    /// The method that a call goes to if it names none: `forward`, or else the first.
    pub fn default_method(&self) -> (&str, &Program) {
        let (name, program) = &self.methods[self.default_position()];
        (name, program)
    }

    /// The package with what `map` makes of each method, given its name.
    pub fn try_map<E: From<Error>>(
        &self,
        mut map: impl FnMut(&str, &Program) -> Result<Program, E>,
    ) -> Result<Package, E> {
        let mapped = self.methods().map(|(name, program)| Ok((name, map(name, program)?)));
        Ok(Package::new(mapped.collect::<Result<Vec<_>, E>>()?)?)
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        self.methods().position(|(own, _)| own == name).ok_or_else(|| {
            let names: Vec<&str> = self.methods().map(|(own, _)| own).collect();
            Error::Input(format!("there is no method `{name}`; the methods are: {}", names.join(", ")))
        })
    }

    pub(crate) fn program(&self, position: usize) -> &Program {
        &self.methods[position].1
    }

    pub(crate) fn default_position(&self) -> usize {
        self.methods().position(|(name, _)| name == Package::FORWARD).unwrap_or(0)
    }

    pub(crate) fn mapped_files(&self) -> MappedFiles {
        let mut files = MappedFiles::default();
        self.methods().for_each(|(_, program)| files.extend(program.mapped_files()));
        files
    }
}

impl From<Program> for Package {
    fn from(program: Program) -> Package {
        Package { methods: vec![(Package::FORWARD.to_owned(), program)] }
    }
}
