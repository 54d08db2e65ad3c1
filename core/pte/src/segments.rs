//! The bytes that follow the program. Each is stored once, and segments overlap where they hold the same.

use std::io::{self, Write};

use depute_ir::Storage;
use hashbrown::HashMap;

use crate::schema::{DataSegment, NamedData, SubsegmentOffsets};
use crate::{Payload, Result};

/// What XNNPACK and every dtype need.
pub const ALIGNMENT: u64 = 16;

/// What all the methods refer to, as positions among the distinct contents.
#[derive(Default)]
pub struct Segments {
    contents: Vec<Storage>,
    by_key: HashMap<String, usize>,
    /// It saves hashing a weight that was met before. Each storage is kept, or its identity could be used again.
    by_identity: HashMap<String, (usize, Storage)>,
    constants: Numbering,
    first_values: Numbering,
    /// Those that are segments of their own, after the two above.
    blobs: Numbering,
    named: Vec<NamedData>,
    names: HashMap<String, u32>,
}

#[derive(Default)]
struct Numbering {
    contents: Vec<usize>,
    numbers: HashMap<usize, u32>,
}

impl Numbering {
    fn number(&mut self, content: usize) -> u32 {
        *self.numbers.entry(content).or_insert_with(|| {
            self.contents.push(content);
            self.contents.len() as u32 - 1
        })
    }
}

const SHARED_SEGMENTS: u32 = 2;

/// Where everything lies, counted from the end of the program.
pub struct Layout {
    pub segments: Vec<DataSegment>,
    pub constants: SubsegmentOffsets,
    pub first_values: SubsegmentOffsets,
    pub named: Vec<NamedData>,
    pub data: Data,
}

/// Each content in order, with its offset.
#[derive(Default)]
pub struct Data {
    parts: Vec<(u64, Storage)>,
    pub size: u64,
}

impl Segments {
    fn under(&mut self, key: &str, data: &Storage) -> usize {
        *self.by_key.entry_ref(key).or_insert_with(|| {
            self.contents.push(data.clone());
            self.contents.len() - 1
        })
    }

    fn content(&mut self, data: &Storage) -> Result<usize> {
        let identity = data.key();
        if let Some((content, _)) = self.by_identity.get(&identity) {
            return Ok(*content);
        }
        let content = self.under(&Payload::key_of(data)?, data);
        self.by_identity.insert(identity, (content, data.clone()));
        Ok(content)
    }

    /// A constant tensor's `data_buffer_idx`. Zero stands for none.
    pub fn constant(&mut self, data: &Storage) -> Result<u32> {
        let content = self.content(data)?;
        Ok(1 + self.constants.number(content))
    }

    /// A mutable tensor's `data_buffer_idx`.
    pub fn first_value(&mut self, data: &Storage) -> Result<u32> {
        let content = self.content(data)?;
        Ok(1 + self.first_values.number(content))
    }

    /// The segment of a delegate's own bytes. Its named data is stored too.
    pub fn payload(&mut self, payload: &Payload) -> Result<u32> {
        for (key, data) in &payload.named_data {
            if !self.names.contains_key(key) {
                let content = self.under(key, data);
                let segment_index = SHARED_SEGMENTS + self.blobs.number(content);
                self.names.insert(key.clone(), segment_index);
                self.named.push(NamedData { key: key.clone(), segment_index });
            }
        }
        let content = self.content(&payload.bytes)?;
        Ok(SHARED_SEGMENTS + self.blobs.number(content))
    }

    /// The runtime loads the constants' segment whole, so they come first and together.
    pub fn lay_out(self) -> Layout {
        let mut data = Data::default();
        let mut offsets = vec![None; self.contents.len()];
        let mut place = |numbering: &Numbering| {
            let placed = numbering.contents.iter().map(|content| {
                let storage = &self.contents[*content];
                let offset = *offsets[*content].get_or_insert_with(|| data.append(storage));
                DataSegment { offset, size: storage.size() as u64 }
            });
            Vec::from_iter(placed)
        };
        let [constants, first_values, blobs] = [&self.constants, &self.first_values, &self.blobs].map(&mut place);
        let span = |parts: &[DataSegment]| DataSegment {
            offset: 0,
            size: parts.iter().map(|part| part.offset + part.size).max().unwrap_or(0),
        };
        let within = |segment_index, parts: &[DataSegment]| {
            let offsets = [0].into_iter().chain(parts.iter().map(|part| part.offset)).collect();
            SubsegmentOffsets { segment_index, offsets }
        };
        Layout {
            segments: [span(&constants), span(&first_values)].into_iter().chain(blobs).collect(),
            constants: within(0, &constants),
            first_values: within(1, &first_values),
            named: self.named,
            data,
        }
    }
}

impl Data {
    fn append(&mut self, storage: &Storage) -> u64 {
        let offset = self.size.next_multiple_of(ALIGNMENT);
        self.parts.push((offset, storage.clone()));
        self.size = offset + storage.size() as u64;
        offset
    }

    pub fn write(&self, sink: &mut dyn Write) -> io::Result<()> {
        let mut written = 0;
        for (offset, storage) in &self.parts {
            sink.write_all(&[0; ALIGNMENT as usize][..(offset - written) as usize])?;
            storage.write(sink)?;
            written = offset + storage.size() as u64;
        }
        Ok(())
    }
}
