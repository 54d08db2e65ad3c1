//! What an artifact says of its program, and the sections in which format 2 holds that.

use super::sections::{IfUnknown, SectionReader, SectionWriter};
use super::wire;
use crate::Result;

const PROGRAM: &str = "program";
const SIGNATURES: &str = "signatures";
const BLOB_VERSIONS: &str = "blob_versions";
const SEGMENTS: &str = "segments";

/// Every format is read into this, and the latest is written from it.
#[derive(Default)]
pub(super) struct Description {
    pub program: wire::Program,
    /// One for each op of the table that is called.
    pub signatures: Vec<wire::Signature>,
    /// A delegate that is not listed has version 0.
    pub blob_versions: Vec<wire::BlobVersion>,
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
        if !self.segment_sizes.is_empty() {
            sections.add(SEGMENTS, IfUnknown::Refuse, &self.segment_sizes)?;
        }
        sections.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Description> {
        let sections = SectionReader::new(bytes, &[PROGRAM, SIGNATURES, BLOB_VERSIONS, SEGMENTS])?;
        Ok(Description {
            program: sections.required(PROGRAM)?,
            signatures: sections.required(SIGNATURES)?,
            blob_versions: sections.optional(BLOB_VERSIONS)?.unwrap_or_default(),
            segment_sizes: sections.optional(SEGMENTS)?.unwrap_or_default(),
        })
    }
}
