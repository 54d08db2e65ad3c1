//! What an artifact says of its program, and the sections in which format 2 holds that.

use super::sections::{IfUnknown, SectionReader, SectionWriter};
use super::wire;
use crate::Result;

const PROGRAM: &str = "program";
const SIGNATURES: &str = "signatures";
const BLOB_VERSIONS: &str = "blob_versions";
const DELEGATE_BUFFERS: &str = "delegate_buffers";
const SEGMENTS: &str = "segments";
const METHODS: &str = "methods";

/// Every format is read into this, and the latest is written from it.
#[derive(Default)]
pub(super) struct Description {
    pub program: wire::Program,
    /// One for each op of the table that is called.
    pub signatures: Vec<wire::Signature>,
    /// A delegate that is not listed has version 0.
    pub blob_versions: Vec<wire::BlobVersion>,
    /// A delegate that is not listed holds none.
    pub delegate_buffers: Vec<wire::DelegateBuffers>,
    /// Every method, unless the program is a lone `forward`. The first is the program above.
    pub methods: Vec<wire::Method>,
    /// Empty in a blob, whose segments are its delegate's constants.
    pub segment_sizes: Vec<u64>,
}

impl Description {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut sections = SectionWriter::default();
        sections.add(PROGRAM, IfUnknown::Refuse, &self.program)?;
        sections.add(SIGNATURES, IfUnknown::Refuse, &self.signatures)?;
        if !self.blob_versions.is_empty() {
            sections.add(BLOB_VERSIONS, IfUnknown::Refuse, &self.blob_versions)?;
        }
        if !self.delegate_buffers.is_empty() {
            sections.add(DELEGATE_BUFFERS, IfUnknown::Skip, &self.delegate_buffers)?;
        }
        if !self.methods.is_empty() {
            sections.add(METHODS, IfUnknown::Refuse, &self.methods)?;
        }
        if !self.segment_sizes.is_empty() {
            sections.add(SEGMENTS, IfUnknown::Refuse, &self.segment_sizes)?;
        }
        sections.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Description> {
        let sections =
            SectionReader::new(bytes, &[PROGRAM, SIGNATURES, BLOB_VERSIONS, DELEGATE_BUFFERS, METHODS, SEGMENTS])?;
        Ok(Description {
            program: sections.required(PROGRAM)?,
            signatures: sections.required(SIGNATURES)?,
            blob_versions: sections.optional(BLOB_VERSIONS)?.unwrap_or_default(),
            delegate_buffers: sections.optional(DELEGATE_BUFFERS)?.unwrap_or_default(),
            methods: sections.optional(METHODS)?.unwrap_or_default(),
            segment_sizes: sections.optional(SEGMENTS)?.unwrap_or_default(),
        })
    }
}
