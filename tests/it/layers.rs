//! The layout of `src/`: no module uses a later layer, and no files use one another in a circle.
//!
//! A name counts against the file that defines it, not against one that re-exports it. Test code must
//! respect the layers too, but it may close a circle.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, ItemMod, ItemUse, Macro, MetaList, UseTree, Visibility};

/// A layer may use only those before it.
const LAYERS: [&str; 14] = [
    "base",
    "chat",
    "machine",
    "catalog",
    "models",
    "retrieval",
    "policy",
    "llm",
    "router",
    "callers",
    "mcp",
    "app",
    "bench",
    "front",
];

/// The segments of a path. A module is known by its path from the crate's root.
type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    file: String,
    /// The path behind each name that a `use` brings in.
    imports: BTreeMap<String, Segments>,
    /// Every path in the module, and whether it counts for circles.
    paths: Vec<(Segments, bool)>,
}

/// Parses a crate, following its `mod` declarations.
struct Reader<'a> {
    source: &'a dyn Fn(&str) -> Option<String>,
    modules: BTreeMap<Segments, Module>,
    current: Segments,
    is_test: bool,
}

impl Reader<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn read_file(&mut self, candidates: &[String]) {
        let found = candidates.iter().find_map(|file| Some((file, (self.source)(file)?)));
        let (file, text) = found.unwrap_or_else(|| panic!("none of {candidates:?} exists"));
        self.module().file = file.clone();
        self.visit_file(&syn::parse_file(&text).unwrap());
    }

    fn note(&mut self, path: Segments, is_re_export: bool) {
        let counts = !self.is_test && !is_re_export;
        self.module().paths.push((path, counts));
    }

    fn note_use(&mut self, tree: &UseTree, mut path: Segments, is_re_export: bool) {
        let (last, name) = match tree {
            UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                return self.note_use(&inner.tree, path, is_re_export);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.note_use(tree, path.clone(), is_re_export));
            }
            UseTree::Name(name) => (name.ident.to_string(), None),
            UseTree::Rename(rename) => (rename.ident.to_string(), Some(rename.rename.to_string())),
            UseTree::Glob(_) => ("*".into(), Some(String::new())),
        };
        path.extend((last != "self").then_some(last));
        self.module().imports.insert(name.unwrap_or_else(|| path[path.len() - 1].clone()), path.clone());
        self.note(path, is_re_export);
    }

    /// The arguments of macros and attributes have no syntax tree, so their paths are found in their text.
    fn note_tokens(&mut self, tokens: &str) {
        let text = tokens.replace(" :: ", "::");
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
        for path in words.filter(|word| word.contains("::")) {
            self.note(path.split("::").map(String::from).collect(), false);
        }
    }
}

impl Visit<'_> for Reader<'_> {
    /// An item's attributes are visited first, so `is_test` holds for the rest of the item.
    fn visit_attribute(&mut self, attribute: &Attribute) {
        let is_cfg_test = |list: &MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
        self.is_test |= attribute.meta.require_list().is_ok_and(is_cfg_test);
        visit::visit_attribute(self, attribute);
    }

    fn visit_item(&mut self, item: &Item) {
        let was_test = self.is_test;
        visit::visit_item(self, item);
        self.is_test = was_test;
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        let was_test = self.is_test;
        visit::visit_impl_item(self, item);
        self.is_test = was_test;
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        item.attrs.iter().for_each(|attribute| self.visit_attribute(attribute));
        let parent_file = self.module().file.clone();
        self.current.push(item.ident.to_string());
        if let Some((_, items)) = &item.content {
            self.module().file = parent_file;
            items.iter().for_each(|item| self.visit_item(item));
        } else {
            let stem = self.current.join("/");
            self.read_file(&[format!("{stem}.rs"), format!("{stem}/mod.rs")]);
        }
        self.current.pop();
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        item.attrs.iter().for_each(|attribute| self.visit_attribute(attribute));
        self.note_use(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(path.segments.iter().map(|segment| segment.ident.to_string()).collect(), false);
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &Macro) {
        self.visit_path(&call.path);
        self.note_tokens(&call.tokens.to_string());
    }

    fn visit_meta_list(&mut self, list: &MetaList) {
        self.note_tokens(&list.tokens.to_string());
    }

    fn visit_visibility(&mut self, _: &Visibility) {}
}

/// The module that `path` leads to from `from`, and whether it names an item there or the module itself.
/// A path into another crate ends in the module where it was written or imported, as no item.
fn resolve(modules: &BTreeMap<Segments, Module>, from: &[String], path: &[String]) -> (Segments, bool) {
    let mut module = from.to_vec();
    for (position, name) in path.iter().enumerate() {
        let (child, rest) = ([&module[..], std::slice::from_ref(name)].concat(), &path[position + 1..]);
        let is_child = modules.contains_key(&child);
        // A function may share its name with a module, as in `pub use cpu::cpu` or `use anyhow::anyhow`.
        let import = modules[&module].imports.get(name);
        let import = import.filter(|import| if is_child { rest.is_empty() } else { import[0] != *name });
        match (name.as_str(), import) {
            ("crate", _) => module.clear(),
            ("super", _) => drop(module.pop()),
            ("self", _) => {}
            (_, Some(import)) => return resolve(modules, &module, &[import, rest].concat()),
            _ if is_child => module = child,
            _ => return (module, position > 0),
        }
    }
    (module, false)
}

/// The shortest way from `start` back to itself.
fn circle<'a>(uses: &BTreeMap<&'a str, BTreeSet<&'a str>>, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut ways, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(way) = ways.pop_front() {
        for &next in uses.get(way[way.len() - 1]).into_iter().flatten() {
            let longer = [&way[..], &[next]].concat();
            if next == start {
                return Some(longer);
            }
            ways.extend(seen.insert(next).then_some(longer));
        }
    }
    None
}

/// What is wrong with the crate whose files `source` gives.
fn faults(source: &dyn Fn(&str) -> Option<String>) -> BTreeSet<String> {
    let mut reader = Reader { source, modules: BTreeMap::new(), current: Vec::new(), is_test: false };
    reader.read_file(&["lib.rs".into()]);
    let layer = |module: &Segments| match module.first() {
        Some(name) => {
            LAYERS.iter().position(|layer| layer == name).unwrap_or_else(|| panic!("add {name} to LAYERS"))
        }
        None => LAYERS.len(),
    };
    let (mut faults, mut uses) = (BTreeSet::new(), BTreeMap::<&str, BTreeSet<&str>>::new());
    for (from, Module { file, paths, .. }) in &reader.modules {
        for (path, counts_for_circles) in paths {
            let (to, is_item) = resolve(&reader.modules, from, path);
            let other = &reader.modules[&to].file;
            if layer(&to) > layer(from) {
                faults.insert(format!("{file} uses the later layer of {other}"));
            } else if *counts_for_circles && is_item && other != file {
                uses.entry(file).or_default().insert(other);
            }
        }
    }
    let mut reported = BTreeSet::new();
    for &file in uses.keys() {
        if let Some(circle) = circle(&uses, file).filter(|_| !reported.contains(file)) {
            faults.insert(format!("circle: {}", circle.join(" -> ")));
            reported.extend(circle);
        }
    }
    faults
}

#[test]
fn the_source_has_no_upward_import_and_no_circle() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let faults = Vec::from_iter(faults(&|file| fs::read_to_string(src.join(file)).ok()));
    assert!(faults.is_empty(), "move what is shared into a lower file:\n{}", faults.join("\n"));
}

#[test]
fn a_small_tree_passes_until_a_bad_line_is_added() {
    let sound = BTreeMap::from([
        ("lib.rs", "mod base; mod chat;"),
        ("base/mod.rs", "mod a; mod b; pub use a::A; pub use self::b::B as Renamed; pub fn top(_: A) {}"),
        ("base/a.rs", "use super::Renamed; pub struct A(Renamed);"),
        ("base/b.rs", "pub(super) struct B; #[cfg(test)] mod tests { use crate::base::A; }"),
        ("chat.rs", "use crate::base::{self, A}; pub fn talk() { base::top() }"),
    ]);
    let faults_with = |line: &str| {
        let source = |file: &str| {
            Some(format!("{} {}", sound.get(file)?, if file == "base/b.rs" { line } else { "" }))
        };
        Vec::from_iter(faults(&source)).join("\n")
    };
    let (upward, circle) =
        ("base/b.rs uses the later layer of chat.rs", "circle: base/a.rs -> base/b.rs -> base/a.rs");
    for (line, expected) in [
        ("", ""),
        ("use crate::chat;", upward),
        ("fn f() { super::super::chat::talk() }", upward),
        ("fn f() { json!({\"a\": crate::chat::talk()}) }", upward),
        ("#[cfg(test)] use crate::chat::talk;", upward),
        ("use super::A;", circle),
        ("use crate::base; fn f(_: Vec<base::A>) {}", circle),
    ] {
        assert_eq!(faults_with(line), expected, "{line}");
    }
    let through_the_parent = faults_with("use super::top;");
    assert_eq!(through_the_parent, "circle: base/a.rs -> base/b.rs -> base/mod.rs -> base/a.rs");
}
