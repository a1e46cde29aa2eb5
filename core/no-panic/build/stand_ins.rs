//! The concrete types with which generic code is examined.

use std::collections::BTreeMap;

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{GenericArgument, WherePredicate, parse_quote};
use syn::{GenericParam, Generics, Ident, Lifetime, Path, PathArguments, Type, TypeParamBound};

use crate::source::{Name, Source};

/// A choice for each generic parameter.
pub type Choice = BTreeMap<Ident, TokenStream>;

/// The traits that [`Scope::stand_ins`] has other types for. `Opaque` implements all the rest.
pub const NOT_OPAQUE: [&str; 5] = ["Operand", "Operator", "Platform", "Transport", "Word"];

/// A place in the source.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub source: &'a Source,
    pub module: &'a Name,
    /// Every public type that implements `Transport`.
    pub transports: &'a [TokenStream],
}

pub fn last(path: &Path) -> String {
    path.segments.last().unwrap().ident.to_string()
}

pub fn traits<'a>(bounds: impl IntoIterator<Item = &'a TypeParamBound>) -> Vec<&'a Path> {
    let paths = bounds.into_iter().filter_map(|bound| match bound {
        TypeParamBound::Trait(it) => Some(&it.path),
        _ => None,
    });
    paths.collect()
}

/// The traits that a parameter must implement, wherever that is said.
pub fn bounds<'a>(generics: &'a Generics, name: &Ident) -> Vec<&'a Path> {
    let inline = generics.type_params().filter(|it| it.ident == *name).map(|it| &it.bounds);
    let predicates = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let later = predicates.filter_map(|predicate| match predicate {
        WherePredicate::Type(it) if *name == it.bounded_ty.to_token_stream().to_string() => {
            Some(&it.bounds)
        }
        _ => None,
    });
    traits(inline.chain(later).flatten())
}

impl Scope<'_> {
    /// The types to try for one that must implement `bounds`, which may name `earlier` parameters.
    pub fn stand_ins(self, bounds: &[&Path], earlier: &Choice) -> Vec<TokenStream> {
        let for_bound = |bound: &&Path| {
            let argument = || {
                let PathArguments::AngleBracketed(list) = &bound.segments.last()?.arguments else {
                    return None;
                };
                match list.args.first()? {
                    GenericArgument::Type(it) => self.spell(it, earlier),
                    GenericArgument::AssocType(it) => self.spell(&it.ty, earlier),
                    _ => None,
                }
            };
            Some(match &*last(bound) {
                "Platform" => self.transports.iter().map(|it| quote!(Over<#it>)).collect(),
                "Transport" => self.transports.to_vec(),
                "Word" if self.definition(bound)[0] == "bellwire_hal" => {
                    vec![quote!(u8), quote!(u16), quote!(u32), quote!(u64)]
                }
                "Operand" | "Word" => vec![quote!(u32), quote!(u64)],
                "Operator" => vec![quote!(bellwire_core::coll::op::Sum)],
                "From" | "Into" => argument().map(|it| vec![quote!(#it)])?,
                "Deref" | "AsRef" => argument().map(|it| vec![quote!(&'static #it)])?,
                "DerefMut" | "AsMut" => argument().map(|it| vec![quote!(&'static mut #it)])?,
                "Fn" | "FnMut" | "FnOnce" | "Iterator" | "IntoIterator" => vec![quote!(_)],
                _ if self.is_ours(bound) => vec![quote!(Opaque)],
                _ => return None,
            })
        };
        bounds.iter().find_map(for_bound).unwrap_or_else(|| vec![quote!(u32)])
    }

    /// Every way to extend `outer` to the parameters of `generics`.
    pub fn choices(self, generics: &Generics, outer: &Choice) -> Vec<Choice> {
        generics.params.iter().fold(vec![outer.clone()], |choices, parameter| {
            let mut extended = Vec::new();
            for mut choice in choices {
                let (name, options) = match parameter {
                    GenericParam::Lifetime(_) => {
                        extended.push(choice);
                        continue;
                    }
                    GenericParam::Const(it) => (&it.ident, vec![quote!(8), quote!(64)]),
                    GenericParam::Type(it) => {
                        (&it.ident, self.stand_ins(&bounds(generics, &it.ident), &choice))
                    }
                };
                assert!(!options.is_empty(), "no stand-in for `{name}` in {:?}", self.module);
                for option in options {
                    choice.insert(name.clone(), option);
                    extended.push(choice.clone());
                }
            }
            extended
        })
    }

    fn definition(self, path: &Path) -> Name {
        let segments: Name = path.segments.iter().map(|it| it.ident.to_string()).collect();
        self.source.definition(self.module, &segments)
    }

    /// Whether `path` names something in the examined crates.
    pub fn is_ours(self, path: &Path) -> bool {
        self.source.modules.contains_key(&self.definition(path)[..1])
    }

    /// `written` as the proof must write it, or `None` if part of it is private.
    pub fn spell(self, written: &Type, choice: &Choice) -> Option<Type> {
        let mut written = written.clone();
        self.respell(choice, true, |speller| speller.visit_type_mut(&mut written))
            .then_some(written)
    }

    /// Lets `visit` rewrite names, and returns whether all were public.
    pub fn respell(
        self,
        choice: &Choice,
        is_static: bool,
        visit: impl FnOnce(&mut Speller),
    ) -> bool {
        let mut speller = Speller { scope: self, choice, is_static, is_public: true };
        visit(&mut speller);
        speller.is_public
    }
}

pub struct Speller<'a> {
    scope: Scope<'a>,
    choice: &'a Choice,
    /// Whether every lifetime becomes `'static`.
    is_static: bool,
    is_public: bool,
}

impl VisitMut for Speller<'_> {
    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        if self.is_static {
            *lifetime = parse_quote!('static);
        }
    }

    fn visit_type_mut(&mut self, written: &mut Type) {
        let chosen = match written {
            Type::Path(it) => it.path.get_ident().and_then(|name| self.choice.get(name)).cloned(),
            Type::ImplTrait(it) if self.is_static => {
                self.scope.stand_ins(&traits(&it.bounds), self.choice).into_iter().next()
            }
            _ => None,
        };
        match chosen {
            Some(chosen) => *written = Type::Verbatim(chosen),
            None => visit_mut::visit_type_mut(self, written),
        }
    }

    fn visit_path_mut(&mut self, path: &mut Path) {
        visit_mut::visit_path_mut(self, path);
        let definition = self.scope.definition(path);
        let Some(name) = self.scope.source.public_name(&definition) else {
            self.is_public = false;
            return;
        };
        let segments = name.iter().map(|segment| format_ident!("{segment}"));
        let arguments = path.segments.last().unwrap().arguments.clone();
        *path = parse_quote!(#(#segments)::*);
        path.segments.last_mut().unwrap().arguments = arguments;
    }
}
