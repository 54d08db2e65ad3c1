use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use depute_lower::Link;
use depute_sharding::{Mesh, Placed, Placements, Request, Summary};

use super::progress::Progress;
use super::summary::counted;
use crate::destination::follow_links;
use crate::error::about;
use crate::pending_file::PendingFile;
use crate::{Error, Result};

#[derive(clap::Args)]
pub(super) struct Shard {
    /// A .pt2 archive, or an artifact with no delegates
    file: PathBuf,
    /// The folder for rank-K.pt2 and plan.json
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The ranks, in one to three dims, such as 4 or 2x2
    #[arg(long)]
    mesh: Mesh,
    /// The share of all weight bytes that one rank may hold
    #[arg(long, value_name = "SHARE", default_value = "1", value_parser = super::positive)]
    max_weight_share: f64,
    /// Give an input, a weight or an output a placement, such as 'layers.*.up.weight=R,S0' or 0=S0
    #[arg(long, value_name = "NAME=PLACEMENTS", value_parser = pin)]
    pin: Vec<(String, Placements)>,
    /// Each rank's device: a built-in profile, such as h100, or a file
    #[arg(long, value_name = "PROFILE", default_value = "cpu")]
    profile: String,
    /// The link along each mesh dim in turn, in place of the profile's
    #[arg(long, value_name = "GBPS:LATENCY_US", value_parser = link)]
    link: Vec<Link>,
    /// Write plan.json alone
    #[arg(long)]
    plan_only: bool,
}

fn pin(text: &str) -> Result<(String, Placements), String> {
    let (name, placements) = text.split_once('=').ok_or("it must be NAME=PLACEMENTS, such as x=S0,R")?;
    Ok((name.trim().to_owned(), placements.parse()?))
}

fn link(text: &str) -> Result<Link, &'static str> {
    let (gbps, latency) = text.split_once(':').ok_or("it must be GB/s and microseconds, such as 50:10")?;
    Ok(Link { gbps: super::positive(gbps)?, latency_us: super::positive(latency)? })
}

impl Shard {
    pub fn run(&self, out: &mut dyn Write) -> Result<()> {
        let progress = Progress::new();
        let mut request = Request::new(self.mesh.clone(), crate::device_profile(&self.profile)?);
        if self.link.len() > request.links.len() {
            return Err(Error::Usage(format!("there are more links than the mesh {} has dims", self.mesh)));
        }
        request.links[..self.link.len()].copy_from_slice(&self.link);
        request.max_weight_share = self.max_weight_share;
        request.pins = self.pin.clone();
        progress.stage(format!("planning {}", self.file.display()));
        let plan = depute_sharding::plan(&crate::load(&self.file)?, &request)?;
        let summary = plan.summary();
        let ranks = if self.plan_only { 0 } else { self.mesh.ranks() };

        about(&self.output, || Ok(std::fs::create_dir_all(follow_links(&self.output)?)?))?;
        let names = (0..ranks).map(|rank| format!("rank-{rank}.pt2")).chain(["plan.json".into()]);
        let paths: Vec<PathBuf> = names.map(|name| self.output.join(name)).collect();
        let mut files = Vec::new();
        for (rank, path) in paths[..ranks].iter().enumerate() {
            progress.stage(format!("writing {}", path.display()));
            files.push(PendingFile::write(path, |sink| Ok(depute_pt2::write(&plan.program_of(rank)?, sink)?))?);
        }
        files.push(PendingFile::write(&paths[ranks], |sink| super::print_json(sink, &summary))?);
        files.into_iter().try_for_each(PendingFile::commit)?;
        drop(progress);
        print(out, &self.mesh, &summary)?;
        Ok(writeln!(out, "wrote plan.json and {} in {}", counted(ranks, "rank"), self.output.display())?)
    }
}

fn print(out: &mut dyn Write, mesh: &Mesh, summary: &Summary) -> std::io::Result<()> {
    let Summary { predicted_ms, lower_bound_ms, weight_share, .. } = *summary;
    let gap = if predicted_ms > 0.0 { 100.0 * (1.0 - lower_bound_ms / predicted_ms) } else { 0.0 };
    writeln!(
        out,
        "mesh {mesh}: predicted {predicted_ms:.3} ms, within {gap:.1}% of the lower bound of {lower_bound_ms:.3} ms"
    )?;
    writeln!(out, "a rank holds at most {:.1}% of the weights", 100.0 * weight_share)?;
    let collectives: Vec<String> = summary.collectives.iter().map(|(name, count)| format!("{count} {name}")).collect();
    writeln!(out, "collectives: {}", if collectives.is_empty() { "none".into() } else { collectives.join(", ") })?;
    for (heading, all) in [("inputs", &summary.inputs), ("weights", &summary.weights), ("outputs", &summary.outputs)] {
        // Repeated layers that are placed alike take one line.
        let mut alike = BTreeMap::<_, Vec<&Placed>>::new();
        let pattern = |name: &str| {
            name.split('.')
                .map(|part| if name != part && part.parse::<u32>().is_ok() { "*" } else { part })
                .collect::<Vec<_>>()
                .join(".")
        };
        all.iter().for_each(|own| {
            alike.entry((pattern(&own.name), own.placements.join(","), &own.shape)).or_default().push(own)
        });
        writeln!(out, "{heading}:")?;
        for ((pattern, placements, shape), group) in alike {
            let name = if group.len() > 1 { format!("{} x {pattern}", group.len()) } else { group[0].name.clone() };
            writeln!(out, "  {placements:8} {name} [{}]", shape.join(", "))?;
        }
    }
    Ok(())
}
