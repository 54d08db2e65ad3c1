//! Meshes, and where a tensor lies on one.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use depute_ir::Dim;

const MOST_DIMS: usize = 3;
const MOST_RANKS: usize = 1 << 16;

/// Ranks arranged in one to three dims, numbered in row-major order. It is written as `2x2`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mesh(Vec<usize>);

/// How a tensor lies along one dim of a mesh. It is written as `R`, `S0` or `P`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Placement {
    /// Every rank has all of it.
    #[default]
    Replicated,
    /// Each rank has a stretch of this dim. Stretches round up, so the last may be shorter.
    Sharded(u8),
    /// It is the sum of what the ranks have.
    Partial,
}

/// A placement for each dim of a mesh, written as `S0,R`. Those that are left out are replicated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Placements(pub [Placement; MOST_DIMS]);

impl FromStr for Mesh {
    type Err = String;

    fn from_str(text: &str) -> Result<Mesh, String> {
        let dims: Option<Vec<usize>> = text
            .split(['x', 'X', '×', ','])
            .map(|size| size.trim().parse().ok().filter(|size| (1..=MOST_RANKS).contains(size)))
            .collect();
        let fits = |dims: &Vec<usize>| dims.len() <= MOST_DIMS && dims.iter().product::<usize>() <= MOST_RANKS;
        dims.filter(fits)
            .map(Mesh)
            .ok_or(format!("a mesh is one to three sizes, such as 4 or 2x2, with at most {MOST_RANKS} ranks"))
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join("x"))
    }
}

impl FromStr for Placements {
    type Err = String;

    fn from_str(text: &str) -> Result<Placements, String> {
        let mut placements = Placements::default();
        for (position, word) in text.split(',').map(|word| word.replace([' ', '(', ')'], "").to_uppercase()).enumerate()
        {
            let axis = word.strip_prefix("SHARD").or(word.strip_prefix('S')).and_then(|axis| axis.parse().ok());
            *placements.0.get_mut(position).ok_or("a mesh has at most three dims")? = match (&*word, axis) {
                ("R" | "REPLICATE", _) => Placement::Replicated,
                (_, Some(axis)) => Placement::Sharded(axis),
                _ => return Err(format!("`{word}` is neither R nor S with a dim, such as S0")),
            };
        }
        Ok(placements)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Placement::Replicated => f.write_str("R"),
            Placement::Sharded(axis) => write!(f, "S{axis}"),
            Placement::Partial => f.write_str("P"),
        }
    }
}

/// The `index`th of `parts` stretches of a dim.
pub(crate) fn stretch(size: usize, parts: usize, index: usize) -> Range<usize> {
    let length = size.div_ceil(parts);
    size.min(index * length)..size.min((index + 1) * length)
}

impl Mesh {
    /// The number of ranks along each dim.
    pub fn dims(&self) -> &[usize] {
        &self.0
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.0.iter().product()
    }

    pub(crate) fn coordinate(&self, rank: usize, dim: usize) -> usize {
        rank / self.0[dim + 1..].iter().product::<usize>() % self.0[dim]
    }

    pub(crate) fn show(&self, placements: Placements) -> Vec<String> {
        placements.0[..self.0.len()].iter().map(Placement::to_string).collect()
    }

    /// The mesh dims along which `axis` is sharded, outermost first.
    fn cutting(&self, placements: Placements, axis: usize) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(move |dim| placements.0[*dim] == Placement::Sharded(axis as u8))
    }

    /// Whether `axis` is cut into equal parts, or not at all.
    pub(crate) fn is_even(&self, shape: &[Dim], placements: Placements, axis: usize) -> bool {
        let parts: usize = self.cutting(placements, axis).map(|dim| self.0[dim]).product();
        parts == 1 || shape[axis].as_const().is_some_and(|size| size > 0 && (size as usize).is_multiple_of(parts))
    }

    /// No rank may be left with nothing, and a dim that is cut twice must come out even.
    pub(crate) fn allows(&self, shape: &[Dim], placements: Placements) -> bool {
        placements.0.iter().enumerate().all(|(dim, placement)| match *placement {
            _ if self.0.get(dim).is_none_or(|ranks| *ranks == 1) => *placement == Placement::Replicated,
            Placement::Sharded(axis) => shape.get(usize::from(axis)).and_then(Dim::as_const).is_some_and(|size| {
                let is_once = self.cutting(placements, axis.into()).count() == 1;
                self.is_even(shape, placements, axis.into())
                    || is_once && !stretch(size as usize, self.0[dim], self.0[dim] - 1).is_empty()
            }),
            _ => true,
        })
    }

    /// The part of dim `axis`, of `size`, that a rank has.
    pub(crate) fn part(&self, size: usize, placements: Placements, axis: usize, rank: usize) -> Range<usize> {
        self.cutting(placements, axis).fold(0..size, |whole, dim| {
            let own = stretch(whole.len(), self.0[dim], self.coordinate(rank, dim));
            whole.start + own.start..whole.start + own.end
        })
    }

    /// The shape that a rank has. That of rank zero is the largest.
    pub(crate) fn local_shape(&self, shape: &[Dim], placements: Placements, rank: usize) -> Vec<Dim> {
        let local = |(axis, size): (usize, &Dim)| {
            size.as_const().map_or(size.clone(), |size| self.part(size as usize, placements, axis, rank).len().into())
        };
        shape.iter().enumerate().map(local).collect()
    }

    /// Every way to pick one of `count` things along each dim. Along a dim of one rank only the first is picked.
    pub(crate) fn combinations(&self, count: usize) -> Vec<[usize; MOST_DIMS]> {
        self.0.iter().enumerate().fold(vec![[0; MOST_DIMS]], |so_far, (dim, ranks)| {
            let with = |mut picks: [usize; MOST_DIMS], pick| {
                picks[dim] = pick;
                picks
            };
            so_far
                .into_iter()
                .flat_map(|picks| (0..if *ranks > 1 { count } else { 1 }).map(move |pick| with(picks, pick)))
                .collect()
        })
    }
}
