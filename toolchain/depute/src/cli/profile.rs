//! What `bench --profile` and `--trace` make of one timed call.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use depute_runtime::Event;
use serde_json::json;

use crate::Result;
use crate::pending_file::PendingFile;

const MOST_ROWS: usize = 12;

/// Milliseconds by name, the most first. Fused work counts for the module of the op that it was fused into.
#[derive(serde::Serialize)]
pub(super) struct ProfileSummary {
    delegates: Vec<ProfileRow>,
    modules: Vec<ProfileRow>,
    ops: Vec<ProfileRow>,
    sources: Vec<ProfileRow>,
}

#[derive(serde::Serialize)]
struct ProfileRow {
    name: String,
    ms: f64,
}

fn totals<'a>(events: impl Iterator<Item = &'a Event>, name: fn(&Event) -> String) -> Vec<ProfileRow> {
    let mut sums = BTreeMap::<String, f64>::new();
    events.for_each(|event| *sums.entry(name(event)).or_default() += event.duration.as_secs_f64() * 1e3);
    let mut rows: Vec<ProfileRow> = sums.into_iter().map(|(name, ms)| ProfileRow { name, ms }).collect();
    rows.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    rows
}

fn module(event: &Event) -> String {
    event
        .origin
        .as_ref()
        .and_then(|origin| origin.module())
        .filter(|path| !path.is_empty())
        .unwrap_or("(the model)")
        .to_owned()
}

fn source(event: &Event) -> String {
    event.origin.as_ref().and_then(|origin| origin.source_line()).unwrap_or_else(|| "(unknown)".to_owned())
}

impl ProfileSummary {
    pub fn of(events: &[Event]) -> ProfileSummary {
        let steps = events.iter().filter(|event| !event.is_inner);
        let work = || events.iter().filter(|event| event.backend.is_none());
        ProfileSummary {
            delegates: totals(steps, |event| {
                event.backend.as_ref().map_or("not delegated".into(), |backend| format!("{} ({backend})", event.name))
            }),
            modules: totals(work(), module),
            ops: totals(work(), |event| event.name.clone()),
            sources: totals(work(), source),
        }
    }

    pub fn print(&self, out: &mut dyn Write) -> std::io::Result<()> {
        let tables = [&self.delegates, &self.modules, &self.ops, &self.sources];
        for (heading, rows) in ["delegate", "module", "op", "source line"].into_iter().zip(tables) {
            writeln!(out, "by {heading}, in one call:")?;
            rows.iter().take(MOST_ROWS).try_for_each(|row| writeln!(out, "{:10.3} ms  {}", row.ms, row.name))?;
            if let Some(rest) = rows.get(MOST_ROWS..).filter(|rest| !rest.is_empty()) {
                writeln!(out, "{:10.3} ms  {} more", rest.iter().map(|row| row.ms).sum::<f64>(), rest.len())?;
            }
        }
        Ok(())
    }
}

/// The Trace Event format, which Perfetto and `chrome://tracing` open.
pub(super) fn write_trace(path: &Path, events: &[Event]) -> Result<()> {
    let entry = |event: &Event| {
        let [start, duration] = [event.start, event.duration].map(|time| time.as_secs_f64() * 1e6);
        let args = json!({"module": module(event), "source": source(event)});
        json!({"name": event.name, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": duration, "args": args})
    };
    PendingFile::write(path, |sink| {
        super::print_json(sink, &json!({"traceEvents": events.iter().map(entry).collect::<Vec<_>>()}))
    })?
    .commit()
}
