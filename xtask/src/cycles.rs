//! Finds modules that import each other.
//!
//! It compares the children of each module: one imports another if it or anything inside it names anything inside
//! the other, directly or through a `use` in between. Tests, and the arguments of macros, are not read.

use anyhow::{Context, Result};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};
use syn::{Attribute, Item, UseTree, visit::Visit};

/// A path, split at `::`. That of a module starts below `crate`.
type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    /// What each name that a `use` brings in stands for.
    imports: BTreeMap<String, Segments>,
    paths: Vec<Segments>,
}

impl Module {
    fn import(&mut self, mut prefix: Segments, tree: &UseTree) {
        let (item, name) = match tree {
            UseTree::Path(path) => {
                prefix.push(path.ident.to_string());
                return self.import(prefix, &path.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.import(prefix.clone(), it));
            }
            UseTree::Glob(_) => return self.paths.push(prefix),
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
        };
        prefix.push(item.to_string());
        self.imports.insert(name.to_string(), prefix.clone());
        self.paths.push(prefix);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Use(import) => self.import(Vec::new(), &import.tree),
            Item::Mod(_) => {}
            Item::Fn(function) if is_test(&function.attrs) => {}
            _ => syn::visit::visit_item(self, item),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.first().is_some_and(|first| first.ident == "crate" || first.ident == "super") {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn is_test(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        let condition = attribute.parse_args::<syn::Ident>();
        attribute.path().is_ident("test") || condition.is_ok_and(|condition| condition == "test")
    })
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    /// Adds the module in `file`, whose children lie in `folder`.
    fn read(&mut self, name: Segments, file: &Path, folder: &Path) -> Result<()> {
        let text =
            std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        let syntax = syn::parse_file(&text).with_context(|| format!("cannot parse {}", file.display()))?;
        for item in &syntax.items {
            let Item::Mod(child) = item else { continue };
            let is_elsewhere = child.attrs.iter().any(|attribute| attribute.path().is_ident("path"));
            if child.content.is_none() && !is_elsewhere && !is_test(&child.attrs) {
                let folder = folder.join(child.ident.to_string());
                let file = Some(folder.with_extension("rs")).filter(|file| file.exists());
                let name = [&name[..], &[child.ident.to_string()]].concat();
                self.read(name, &file.unwrap_or_else(|| folder.join("mod.rs")), &folder)?;
            }
        }
        self.0.entry(name).or_default().visit_file(&syntax);
        Ok(())
    }

    /// The module that defines what `path` names in the module `from`, or `None` if that is in another crate.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Segments> {
        let mut at = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(segment)].concat();
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                _ if index == 0 => return None,
                _ => {
                    let import = self.0.get(&at)?.imports.get(segment);
                    return import.map_or_else(|| Some(at.clone()), |path| self.resolve(&at, path));
                }
            }
        }
        Some(at)
    }

    /// The imports between siblings, each with an example.
    fn edges(&self) -> BTreeMap<[Segments; 2], String> {
        let mut edges = BTreeMap::new();
        for (from, module) in &self.0 {
            for path in &module.paths {
                let Some(to) = self.resolve(from, path) else { continue };
                if let Some(depth) = from.iter().zip(&to).position(|(one, other)| one != other) {
                    let example = format!("{} uses {}", from.join("::"), path.join("::"));
                    edges.entry([from[..=depth].to_vec(), to[..=depth].to_vec()]).or_insert(example);
                }
            }
        }
        edges
    }
}

/// A line for each import that is part of a cycle, in the crate whose `lib.rs` lies in `source`.
pub fn find(source: &Path) -> Result<Vec<String>> {
    let mut modules = Crate::default();
    modules.read(Vec::new(), &source.join("lib.rs"), source)?;
    let edges = modules.edges();
    let leads_to = |start: &Segments, goal: &Segments| {
        let mut seen = BTreeSet::new();
        let mut open = vec![start];
        while let Some(at) = open.pop() {
            open.extend(edges.keys().filter(|[from, to]| from == at && seen.insert(to)).map(|[_, to]| to));
        }
        seen.contains(goal)
    };
    let cyclic = edges.iter().filter(|([from, to], _)| leads_to(to, from));
    Ok(cyclic
        .map(|([from, to], example)| format!("{} -> {}: {example}", from.join("::"), to.join("::")))
        .collect())
}

#[test]
fn a_cycle_is_found_through_a_reexport_but_not_through_a_test() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("lib.rs", "mod a; mod b; mod c; pub use a::A; pub struct Root;");
    write("a.rs", "use crate::{Root, b::B}; pub struct A;");
    write("b.rs", "pub struct B(super::c::C);");
    write("c.rs", "pub struct C; #[test] fn test() { crate::A; }");
    assert_eq!(find(folder.path()).unwrap(), [""; 0]);
    write("c.rs", "pub struct C(crate::A);");
    assert_eq!(find(folder.path()).unwrap().len(), 3);
}
