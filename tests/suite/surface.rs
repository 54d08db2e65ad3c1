//! What a release promises, and what each crate may depend on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use quote::{ToTokens, quote};
use syn::{Attribute, ImplItem, Item, TraitItem, UseTree, Visibility};

/// Each crate, and those of ours that it may use. `docs/architecture.md` says why.
const CRATES: [(&str, &[&str]); 19] = [
    ("core/numerics", &[]),
    ("core/ir", &["numerics"]),
    ("core/pt2", &["ir"]),
    ("core/pte", &["ir"]),
    ("core/lower", &["ir"]),
    ("core/runtime", &["ir"]),
    ("core/abi", &["ir", "lower", "runtime"]),
    ("partitioners/builtin", &["ir", "lower"]),
    ("partitioners/sharding", &["ir", "lower"]),
    ("backends/fusion", &["ir"]),
    ("backends/cpu", &["fusion", "ir", "lower", "runtime"]),
    ("backends/cuda", &["fusion", "ir", "lower", "runtime"]),
    ("backends/xnnpack", &["fusion", "ir", "lower", "partitioners", "pte", "runtime"]),
    (
        "toolchain/depute",
        &[
            "abi",
            "cpu",
            "cuda",
            "fusion",
            "ir",
            "lower",
            "partitioners",
            "pt2",
            "pte",
            "runtime",
            "sharding",
            "xnnpack",
        ],
    ),
    ("tests/conformance", &["depute"]),
    ("backends/example", &["depute"]),
    ("backends/npu", &["depute"]),
    ("toolchain/python", &["depute"]),
    ("toolchain/c", &["abi", "cpu", "ir", "runtime"]),
];

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[test]
fn crates_depend_only_on_those_below_them() {
    for (folder, allowed) in CRATES {
        let manifest = std::fs::read_to_string(in_repository(folder).join("Cargo.toml")).unwrap();
        let (_, rest) = manifest.split_once("[dependencies]\n").unwrap();
        let names =
            rest.lines().take_while(|line| !line.starts_with('[')).filter_map(|line| line.split(['.', ' ']).next());
        let ours = names.filter(|name| name.starts_with("depute")).map(|name| name.trim_start_matches("depute-"));
        assert_eq!(ours.collect::<Vec<_>>(), allowed, "{folder}");
    }
}

#[test]
fn every_crate_is_in_the_table() {
    for group in ["core", "partitioners", "backends", "toolchain"] {
        for entry in std::fs::read_dir(in_repository(group)).unwrap().map(Result::unwrap) {
            let folder = format!("{group}/{}", entry.file_name().display());
            let is_crate = entry.path().join("Cargo.toml").exists();
            assert!(!is_crate || CRATES.iter().any(|(listed, _)| *listed == folder), "{folder}");
        }
    }
}

fn is_hidden(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| text(attribute) == "#[doc(hidden)]")
}

fn is_shown(visibility: &Visibility, attributes: &[Attribute]) -> bool {
    matches!(visibility, Visibility::Public(_)) && !is_hidden(attributes)
}

fn text(tokens: impl ToTokens) -> String {
    let tight = [" ::", ":: ", " <", "< ", " >", "& ", " (", " ,", " :", "# ", " ;", " ?"];
    let spaced = tokens.into_token_stream().to_string().replace(" ->", "\u{1}");
    tight.iter().fold(spaced, |text, pair| text.replace(pair, pair.trim())).replace(",)", ")").replace('\u{1}', " ->")
}

fn marks(attributes: &[Attribute]) -> String {
    let kept = attributes.iter().filter(|own| own.path().is_ident("derive") || own.path().is_ident("non_exhaustive"));
    kept.map(|own| format!(" {}", text(own))).collect()
}

fn names(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => names(&path.tree),
        UseTree::Name(name) => vec![name.ident.to_string()],
        UseTree::Rename(renamed) => vec![renamed.rename.to_string()],
        UseTree::Group(group) => group.items.iter().flat_map(names).collect(),
        UseTree::Glob(_) => panic!("a public glob hides what it exports"),
    }
}

#[derive(Default)]
struct Surface {
    /// The crate's path, and the names that it exports with `pub use`. Some are modules.
    root: String,
    reexported: Vec<String>,
    /// The modules in which users find each name.
    exported: BTreeMap<String, BTreeSet<String>>,
    /// The lines about each name that is public in its own file.
    described: BTreeSet<(String, String)>,
}

fn items(file: &Path) -> Vec<Item> {
    syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap().items
}

impl Surface {
    fn of(folder: &str) -> Surface {
        let file = in_repository(folder).join("src/lib.rs");
        let mut surface = Surface { root: folder.to_owned(), ..Surface::default() };
        for item in items(&file) {
            if let Item::Use(import) = item
                && is_shown(&import.vis, &import.attrs)
            {
                surface.reexported.extend(names(&import.tree));
            }
        }
        surface.read(&file, Some(folder));
        surface
    }

    /// `module` is `None` below a private one.
    fn read(&mut self, file: &Path, module: Option<&str>) {
        for item in items(file) {
            let mut exported = Vec::new();
            match &item {
                // The format's own types share names with the IR's.
                Item::Mod(inner) if inner.content.is_none() && inner.ident != "wire" && !is_hidden(&inner.attrs) => {
                    let flat = file.with_file_name(format!("{}.rs", inner.ident));
                    let nested = flat.with_extension("").join("mod.rs");
                    let is_reexported = self.reexported.contains(&inner.ident.to_string());
                    let outer = module.or(is_reexported.then_some(&self.root));
                    let outer = outer.filter(|_| is_shown(&inner.vis, &inner.attrs));
                    let path = outer.map(|outer| format!("{outer}::{}", inner.ident));
                    self.read(if flat.exists() { &flat } else { &nested }, path.as_deref());
                }
                Item::Use(import) if is_shown(&import.vis, &import.attrs) => exported = names(&import.tree),
                Item::Impl(block) => self.implementation(block),
                _ => {
                    if let Some((name, lines)) = definition(&item) {
                        self.described.extend(lines.into_iter().map(|line| (name.clone(), line)));
                        exported.push(name);
                    }
                }
            }
            for (name, module) in exported.into_iter().filter_map(|name| Some((name, module?))) {
                self.exported.entry(name).or_default().insert(module.to_owned());
            }
        }
    }

    fn implementation(&mut self, block: &syn::ItemImpl) {
        let name = text(&block.self_ty).split('<').next().unwrap().to_owned();
        let member = |item: &ImplItem| match item {
            ImplItem::Fn(own) if is_shown(&own.vis, &own.attrs) => Some(text(&own.sig)),
            ImplItem::Const(own) if is_shown(&own.vis, &own.attrs) => {
                Some(format!("const {}: {}", own.ident, text(&own.ty)))
            }
            _ => None,
        };
        let lines = block
            .trait_
            .iter()
            .map(|(_, path, _)| format!("impl {}", text(path)))
            .chain(block.items.iter().filter_map(member));
        self.described.extend(lines.map(|line| (name.clone(), line)));
    }
}

fn definition(item: &Item) -> Option<(String, Vec<String>)> {
    let (name, lines) = match item {
        Item::Fn(own) if is_shown(&own.vis, &own.attrs) => (&own.sig.ident, vec![text(&own.sig)]),
        Item::Const(own) if is_shown(&own.vis, &own.attrs) => (&own.ident, vec![format!("const: {}", text(&own.ty))]),
        Item::Type(own) if is_shown(&own.vis, &own.attrs) => (&own.ident, vec![format!("type = {}", text(&own.ty))]),
        Item::Struct(own) if is_shown(&own.vis, &own.attrs) => {
            let field = |syn::Field { ident, ty, .. }: &syn::Field| text(quote!(field #ident: #ty));
            let fields = own.fields.iter().filter(|field| is_shown(&field.vis, &field.attrs)).map(field);
            (&own.ident, fields.chain([format!("struct{}{}", text(&own.generics), marks(&own.attrs))]).collect())
        }
        Item::Enum(own) if is_shown(&own.vis, &own.attrs) => {
            let variant = |variant: &syn::Variant| {
                let fields = variant.fields.iter().map(|syn::Field { ident, ty, .. }| text(quote!(#ident #ty)));
                format!("variant {}({}){}", variant.ident, fields.collect::<Vec<_>>().join(", "), marks(&variant.attrs))
            };
            (&own.ident, own.variants.iter().map(variant).chain([format!("enum{}", marks(&own.attrs))]).collect())
        }
        Item::Trait(own) if is_shown(&own.vis, &own.attrs) => {
            let method = |item: &TraitItem| match item {
                TraitItem::Fn(own) => {
                    format!("{} {}", if own.default.is_some() { "provided" } else { "required" }, text(&own.sig))
                }
                other => text(other),
            };
            (&own.ident, own.items.iter().map(method).chain([format!("trait: {}", text(&own.supertraits))]).collect())
        }
        _ => return None,
    };
    Some((name.to_string(), lines))
}

/// A line that is changed or removed here breaks programs that were written against a release.
#[test]
fn the_rust_surface_is_as_promised() {
    let folders = CRATES.map(|(folder, _)| folder);
    let mut listing = String::new();
    let has_no_api =
        ["core/abi", "core/numerics", "backends/example", "backends/npu", "toolchain/c", "toolchain/python"];
    for folder in folders.into_iter().filter(|folder| !has_no_api.contains(folder)) {
        let surface = Surface::of(folder);
        for (name, modules) in &surface.exported {
            listing.extend(modules.iter().map(|module| format!("{module}::{name}\n")));
            listing.extend(
                surface.described.iter().filter(|(own, _)| own == name).map(|(_, line)| format!("    {line}\n")),
            );
        }
    }
    crate::snapshot("rust_surface", listing);
}
