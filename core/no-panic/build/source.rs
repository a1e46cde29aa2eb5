//! The modules of some crates, and the public name of what each mentions.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use quote::ToTokens;
use syn::{Attribute, Item, UseTree, Visibility};

/// The segments of a path, from the crate's name on.
pub type Name = Vec<String>;

#[derive(Default)]
pub struct Module {
    pub items: Vec<Item>,
    /// Each name in scope, with the path that a `use` gives it, unless it is defined here.
    scope: BTreeMap<String, Option<Name>>,
    exports: Vec<String>,
}

#[derive(Default)]
pub struct Source {
    pub modules: BTreeMap<Name, Module>,
    /// From where something is defined to where a user finds it.
    public: BTreeMap<Name, Name>,
}

pub fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

/// Whether an item is in an ordinary build.
pub fn is_shipped(attributes: &[Attribute]) -> bool {
    let text = |attribute: &Attribute| attribute.meta.to_token_stream().to_string();
    !attributes.iter().any(|it| matches!(&*text(it).replace(' ', ""), "cfg(loom)" | "cfg(test)"))
}

pub fn join(module: &[String], last: impl ToString) -> Name {
    [module, &[last.to_string()]].concat()
}

fn parse(file: &Path) -> Vec<Item> {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}")).items
}

impl Source {
    /// Takes each crate's name and the directory of its `lib.rs`.
    pub fn read(crates: &[(&str, &str)]) -> Self {
        let mut source = Self::default();
        for (name, directory) in crates {
            let (root, directory) = (join(&[], name), Path::new(directory));
            source.add(root.clone(), parse(&directory.join("lib.rs")), directory);
            source.export(&root, &root);
        }
        source
    }

    fn add(&mut self, name: Name, items: Vec<Item>, directory: &Path) {
        let mut module = Module::default();
        for item in &items {
            let (attributes, visibility, ident) = match item {
                Item::Const(it) => (&it.attrs, &it.vis, &it.ident),
                Item::Enum(it) => (&it.attrs, &it.vis, &it.ident),
                Item::Fn(it) => (&it.attrs, &it.vis, &it.sig.ident),
                Item::Mod(it) => (&it.attrs, &it.vis, &it.ident),
                Item::Struct(it) => (&it.attrs, &it.vis, &it.ident),
                Item::Trait(it) => (&it.attrs, &it.vis, &it.ident),
                Item::Type(it) => (&it.attrs, &it.vis, &it.ident),
                Item::Use(it) if is_shipped(&it.attrs) => {
                    module.import(&[], &it.tree, is_public(&it.vis));
                    continue;
                }
                _ => continue,
            };
            if !is_shipped(attributes) {
                continue;
            }
            module.bind(ident.to_string(), None, is_public(visibility));
            if let Item::Mod(child) = item {
                let directory = directory.join(ident.to_string());
                let items = match (&child.content, directory.with_extension("rs")) {
                    (Some((_, items)), _) => items.clone(),
                    (None, file) if file.exists() => parse(&file),
                    (None, _) => parse(&directory.join("mod.rs")),
                };
                self.add(join(&name, ident), items, &directory);
            }
        }
        self.modules.insert(name, Module { items, ..module });
    }

    fn export(&mut self, module: &Name, known_as: &Name) {
        for name in self.modules[module].exports.clone() {
            let (definition, path) = (self.member(module, &name), join(known_as, &name));
            if self.modules.contains_key(&definition) {
                self.export(&definition, &path);
            }
            self.public.entry(definition).or_insert(path);
        }
    }

    fn member(&self, module: &Name, name: &str) -> Name {
        match self.modules.get(module).and_then(|module| module.scope.get(name)) {
            Some(Some(path)) => self.definition(module, path),
            _ => join(module, name),
        }
    }

    /// Where `path`, as written in `module`, is defined.
    pub fn definition(&self, module: &Name, path: &[String]) -> Name {
        let first = &*path[0];
        // What a macro defines is in no scope, but is known once it has been exported.
        let is_local = self.modules[module].scope.contains_key(first)
            || self.public.contains_key(&join(module, first));
        let start = match first {
            "crate" => module[..1].to_vec(),
            "self" | "super" => module.clone(),
            _ if is_local => self.member(module, first),
            _ => join(&[], first),
        };
        path[usize::from(first != "super")..].iter().fold(start, |at, segment| match &**segment {
            "super" => at[..at.len() - 1].to_vec(),
            "self" => at,
            _ => self.member(&at, segment),
        })
    }

    /// How another crate names a definition, if it can.
    pub fn public_name<'a>(&'a self, definition: &'a Name) -> Option<&'a Name> {
        let is_ours = self.modules.contains_key(&definition[..1]);
        if is_ours { self.public.get(definition) } else { Some(definition) }
    }
}

impl Module {
    fn bind(&mut self, name: String, path: Option<Name>, is_public: bool) {
        if is_public {
            self.exports.push(name.clone());
        }
        self.scope.insert(name, path);
    }

    fn import(&mut self, prefix: &[String], tree: &UseTree, is_public: bool) {
        match tree {
            UseTree::Path(it) => self.import(&join(prefix, &it.ident), &it.tree, is_public),
            UseTree::Group(it) => it.items.iter().for_each(|it| self.import(prefix, it, is_public)),
            UseTree::Name(it) if it.ident == "self" => {
                self.bind(prefix[prefix.len() - 1].clone(), Some(prefix.to_vec()), is_public);
            }
            UseTree::Name(it) => {
                self.bind(it.ident.to_string(), Some(join(prefix, &it.ident)), is_public);
            }
            UseTree::Rename(it) => {
                self.bind(it.rename.to_string(), Some(join(prefix, &it.ident)), is_public);
            }
            UseTree::Glob(_) => assert!(!is_public, "name what {prefix:?} exports, one by one"),
        }
    }
}
