//! The file: the program with a header inside it, and then the segments.

use std::io::Write;

use depute_ir::{MappedFiles, Program};

use crate::emit::{self, SharedState};
use crate::segments::{ALIGNMENT, Data, Segments};
use crate::{Result, prepare, schema, tables};

/// It follows the buffer's root offset and identifier.
const HEADER_START: usize = 8;
const HEADER_BYTES: usize = 32;

/// A `.pte` file that is ready to be written. Its weights are still where the programs have them.
pub struct Pte {
    front: Vec<u8>,
    data: Data,
    sources: MappedFiles,
}

impl Pte {
    /// Takes each method with its name. It fails for all that the file cannot hold, so that writing does not.
    pub fn new<'a>(methods: impl IntoIterator<Item = (&'a str, &'a Program)>) -> Result<Pte> {
        let methods = Vec::from_iter(methods);
        let mut sources = MappedFiles::default();
        methods.iter().for_each(|(_, program)| sources.extend(program.mapped_files()));
        let mut segments = Segments::default();
        let mut state = SharedState::default();
        let mut plan = |(name, program): &(&str, &Program)| {
            emit::method(name, &prepare::graph(program.graph())?, program.interface(), &mut segments, &mut state)
        };
        let mut execution_plan = sources.reading(|| methods.iter().map(&mut plan).collect::<Result<Vec<_>>>())?;
        state.finish(&mut execution_plan);

        let layout = segments.lay_out();
        let program = schema::Program {
            version: 0,
            execution_plan,
            constant_buffer: [],
            backend_delegate_data: [],
            segments: layout.segments,
            constant_segment: layout.constants,
            mutable_data_segments: vec![layout.first_values],
            named_data: layout.named,
        };
        let front = with_header(tables::finish(&program, schema::IDENTIFIER), layout.data.size);
        Ok(Pte { front, data: layout.data, sources })
    }

    /// How many bytes [`write`](Self::write) writes.
    pub fn size(&self) -> u64 {
        self.front.len() as u64 + self.data.size
    }

    /// Writes the file.
    pub fn write(&self, sink: &mut dyn Write) -> Result<()> {
        sink.write_all(&self.front)?;
        self.sources.reading(|| Ok(self.data.write(sink)?))
    }
}

/// Every offset but the root's is relative, so only that one moves when the header is put in.
fn with_header(mut program: Vec<u8>, data_size: u64) -> Vec<u8> {
    let root = u32::from_le_bytes([program[0], program[1], program[2], program[3]]) + HEADER_BYTES as u32;
    program[..4].copy_from_slice(&root.to_le_bytes());
    let program_size = (program.len() + HEADER_BYTES) as u64;
    let data_start = program_size.next_multiple_of(ALIGNMENT);
    let mut header = [*b"eh00", (HEADER_BYTES as u32).to_le_bytes()].concat();
    header.extend([program_size, data_start, data_size].into_iter().flat_map(u64::to_le_bytes));
    program.splice(HEADER_START..HEADER_START, header);
    program.resize(data_start as usize, 0);
    program
}
