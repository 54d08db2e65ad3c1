//! Named sections. bincode's structs cannot gain fields, so the format grows by gaining sections.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{codec, damaged};
use crate::{Error, Result};

/// What a release does with a section that it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum IfUnknown {
    /// The program means the same without it.
    Skip,
    Refuse,
}

#[derive(Serialize, Deserialize)]
struct Section<'a> {
    name: &'a str,
    if_unknown: IfUnknown,
    bytes: &'a [u8],
}

#[derive(Default)]
pub(super) struct SectionWriter {
    sections: Vec<(&'static str, IfUnknown, Vec<u8>)>,
}

impl SectionWriter {
    pub fn add(&mut self, name: &'static str, if_unknown: IfUnknown, value: &impl Serialize) -> Result<()> {
        self.sections.push((name, if_unknown, codec::encode(value)?));
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        let sections = self.sections.iter();
        let sections = sections.map(|(name, if_unknown, bytes)| Section { name, if_unknown: *if_unknown, bytes });
        codec::encode(&sections.collect::<Vec<_>>())
    }
}

pub(super) struct SectionReader<'a> {
    sections: Vec<Section<'a>>,
}

impl<'a> SectionReader<'a> {
    /// Refuses bytes that need a section which is not among `known`.
    pub fn new(bytes: &'a [u8], known: &[&str]) -> Result<SectionReader<'a>> {
        let mut sections: Vec<Section<'a>> = Vec::new();
        for section in codec::decode::<Vec<Section<'a>>>(bytes)? {
            if sections.iter().any(|earlier| earlier.name == section.name) {
                return Err(damaged(&format!("it has two sections `{}`", section.name)));
            }
            if known.contains(&section.name) {
                sections.push(section);
            } else if section.if_unknown == IfUnknown::Refuse {
                return Err(Error::NeedsUpgrade(format!("the section `{}`", section.name)));
            }
        }
        Ok(SectionReader { sections })
    }

    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let section = self.sections.iter().find(|section| section.name == name);
        section.map(|section| codec::decode(section.bytes)).transpose()
    }

    pub fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| damaged(&format!("it has no section `{name}`")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_second(name: &'static str, if_unknown: IfUnknown) -> Vec<u8> {
        let mut writer = SectionWriter::default();
        writer.add(name, if_unknown, &"from a later release").unwrap();
        writer.add("count", IfUnknown::Refuse, &7u32).unwrap();
        writer.finish().unwrap()
    }

    fn count(bytes: &[u8]) -> Result<u32> {
        SectionReader::new(bytes, &["count"])?.required("count")
    }

    #[test]
    fn an_unknown_section_is_skipped_only_if_it_says_so() {
        assert_eq!(count(&with_second("hints", IfUnknown::Skip)).unwrap(), 7);
        let refusal = count(&with_second("methods", IfUnknown::Refuse)).unwrap_err().to_string();
        assert!(refusal.contains("`methods`") && refusal.contains("upgrade depute"), "{refusal}");
    }

    #[test]
    fn a_section_that_is_missing_or_there_twice_is_damage() {
        assert!(matches!(count(&with_second("count", IfUnknown::Skip)), Err(Error::Damaged(_))));
        assert!(matches!(count(&SectionWriter::default().finish().unwrap()), Err(Error::Damaged(_))));
    }
}
