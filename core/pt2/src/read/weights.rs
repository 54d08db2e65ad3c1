use depute_ir::{Graph, NodeKind, Storage, Strided, Tensor};
use hashbrown::HashMap;

use super::pickled_weights::PickledWeights;
use super::subclasses::InnerWeight;
use super::symbols::dtype;
use crate::Result;
use crate::archive::Archive;
use crate::error::{damaged, unsupported};
use crate::schema::{PayloadConfig, STRIDED, SymValue, TensorMeta};

/// The parameters, buffers and constants of an archive.
pub(super) struct ArchiveWeights<'a, 'f> {
    archive: &'a mut Archive<'f>,
    folders: Vec<(&'static str, PayloadConfig)>,
    /// How far into each entry any weight reaches, in bytes.
    reaches: HashMap<String, usize>,
    pickled: PickledWeights,
}

/// What the archive holds under a weight's name.
pub(super) enum StoredWeight {
    Plain { tensor: Tensor, requires_grad: bool },
    Subclass(Vec<InnerWeight>),
}

fn layout(name: &str, meta: &TensorMeta) -> Result<Strided> {
    let count = |value: &SymValue| match value {
        SymValue::AsInt(value) => usize::try_from(*value).map_err(|_| damaged!("`{name}` has a size of {value}")),
        _ => Err(damaged!("`{name}` has a symbolic size")),
    };
    let counts = |values: &[SymValue]| values.iter().map(count).collect::<Result<Vec<_>>>();
    let mut layout =
        Strided { shape: counts(&meta.sizes)?, strides: counts(&meta.strides)?, offset: count(&meta.storage_offset)? };
    if meta.is_complex() {
        layout.strides.iter_mut().chain([&mut layout.offset]).for_each(|count| *count = count.saturating_mul(2));
        layout.shape.push(2);
        layout.strides.push(1);
    }
    Ok(layout)
}

impl<'a, 'f> ArchiveWeights<'a, 'f> {
    pub fn open(archive: &'a mut Archive<'f>) -> Result<Self> {
        let mut folders = Vec::<(_, PayloadConfig)>::new();
        let mut reaches = HashMap::new();
        for folder in ["weights", "constants"] {
            let config = archive.json(&format!("data/{folder}/{}_{folder}_config.json", archive.program))?;
            folders.extend(config.map(|config| (folder, config)));
        }
        for (folder, config) in &folders {
            for (name, payload) in &config.config {
                let bytes = |meta| Some(layout(name, meta).ok()?.end().saturating_mul(dtype(meta.dtype).ok()?.size()));
                let reach = reaches.entry(format!("data/{folder}/{}", payload.path_name)).or_default();
                *reach = payload.tensor_meta.as_ref().and_then(bytes).unwrap_or(0).max(*reach);
            }
        }
        let names = folders.iter().flat_map(|(_, config)| config.config.keys().cloned()).collect();
        Ok(ArchiveWeights { archive, folders, reaches, pickled: PickledWeights::new(names) })
    }

    pub fn read(&mut self, name: &str) -> Result<StoredWeight> {
        if self.folders.is_empty() {
            return Err(unsupported!(
                "the weights are pickled, as torch 2.8 saved them; export with torch 2.9 or newer"
            ));
        }
        let found = self.folders.iter().find_map(|(folder, config)| Some((folder, config.config.get(name)?)));
        let (folder, payload) = found.ok_or_else(|| damaged!("the weight `{name}` is missing"))?;
        let Some(meta) = payload.tensor_meta.as_ref().filter(|meta| meta.layout == STRIDED) else {
            return Err(unsupported!("the weight `{name}` is no dense tensor, which is not supported"));
        };
        let path = format!("data/{folder}/{}", payload.path_name);
        if payload.use_pickle {
            return self.pickled.split(self.archive, name, &path).map(StoredWeight::Subclass);
        }
        let layout = layout(name, meta)?;
        let stored = self.archive.entry(&path, self.reaches[&path])?.ok_or_else(|| damaged!("{path} is missing"))?;
        let storage = if stored.size() == 0 && layout.numel() > 0 { Storage::absent() } else { stored };
        let tensor = Tensor::new(dtype(meta.dtype)?, layout, storage);
        let tensor = tensor.map_err(|error| damaged!("the weight `{name}`: {error}"))?;
        Ok(StoredWeight::Plain { tensor, requires_grad: meta.requires_grad })
    }
}

/// A write to one weight would show in another that shares its memory, which separate values cannot reproduce.
pub(super) fn check_state_is_apart(graph: &Graph) -> Result<()> {
    if graph.write_backs().is_empty() {
        return Ok(());
    }
    let use_counts = graph.use_counts();
    let mut by_storage = std::collections::BTreeMap::<_, Vec<_>>::new();
    for node in
        graph.nodes().filter(|node| use_counts[node.id().index()] > 0 || matches!(node.kind, NodeKind::State(_)))
    {
        if let NodeKind::Constant(weight) | NodeKind::State(weight) = &node.node().kind
            && !weight.tensor.storage().is_absent()
        {
            by_storage.entry(weight.tensor.storage().key()).or_default().push((node, weight));
        }
    }
    let bytes =
        |tensor: &Tensor| tensor.layout().offset * tensor.dtype().size()..tensor.layout().end() * tensor.dtype().size();
    let pairs = by_storage.values().flat_map(|group| {
        let written = group.iter().filter(|(node, _)| matches!(node.kind, NodeKind::State(_)));
        written.flat_map(move |(_, written)| group.iter().map(move |(_, other)| (written, other)))
    });
    let overlapping = pairs.filter(|(written, other)| {
        let a = bytes(&written.tensor);
        let b = bytes(&other.tensor);
        written.name != other.name && a.start.max(b.start) < a.end.min(b.end)
    });
    match overlapping.map(|(written, other)| (&written.name, &other.name)).min() {
        Some((written, other)) => Err(unsupported!(
            "the model writes to `{written}`, which shares memory with `{other}`; \
             take the view inside `forward` instead"
        )),
        None => Ok(()),
    }
}
