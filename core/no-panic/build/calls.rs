//! The generated part of the proof.
//!
//! It calls free functions, inherent methods and the methods of trait implementations, and drops
//! every type that has any. It leaves out formatting, and whatever a macro or a `derive` defines.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::visit_mut::VisitMut;
use syn::{FnArg, GenericParam, ImplItem, Item, ItemImpl, ItemTrait, PathArguments, ReturnType};
use syn::{Signature, TraitItem, Type, parse_quote};

use crate::source::{Source, is_public, is_shipped};
use crate::stand_ins::{Choice, NOT_OPAQUE, Scope, bounds, last, traits};

#[derive(Default)]
struct Proof {
    /// One to a line, so that the compiler's errors can be read.
    items: Vec<TokenStream>,
    calls: Vec<syn::Ident>,
}

pub fn write(source: &Source) -> String {
    let items = || {
        source.modules.iter().flat_map(|(name, it)| it.items.iter().map(move |item| (name, item)))
    };
    let mut transports = Vec::new();
    for (module, item) in items() {
        if let Item::Impl(block @ ItemImpl { trait_: Some((_, path, _)), .. }) = item
            && last(path) == "Transport"
        {
            let scope = Scope { source, module, transports: &[] };
            let types = instances(scope, block);
            transports.extend(types.into_iter().map(|(it, _)| it.into_token_stream()));
        }
    }

    let mut proof = Proof::default();
    if !transports.is_empty() {
        proof.items.push(quote! {
            pub struct Over<T>(T);
            impl<T: bellwire_core::transport::Transport> bellwire_core::proto::Platform for Over<T> {
                type Source = Opaque;
                type Clock = Opaque;
                type Transport = T;
            }
        });
    }
    for (module, item) in items() {
        let scope = Scope { source, module, transports: &transports };
        match item {
            Item::Fn(it) if is_shipped(&it.attrs) => {
                let name = &it.sig.ident;
                if let Some(path) = scope.spell(&parse_quote!(#name), &Choice::new()) {
                    proof.call(scope, &quote!(#path), &it.sig, &Choice::new());
                }
            }
            Item::Impl(it) if is_shipped(&it.attrs) => proof.call_methods(scope, it),
            Item::Trait(it) if is_shipped(&it.attrs) => proof.implement(scope, it),
            _ => {}
        }
    }
    let Proof { mut items, calls } = proof;
    items.push(quote!(pub static ALL: &[unsafe fn()] = &[#(#calls),*];));
    items.iter().map(|item| format!("{item}\n")).collect()
}

/// The public types that a block applies to.
fn instances(scope: Scope, block: &ItemImpl) -> Vec<(Type, Choice)> {
    let choices = scope.choices(&block.generics, &Choice::new()).into_iter();
    choices.filter_map(|choice| Some((scope.spell(&block.self_ty, &choice)?, choice))).collect()
}

impl Proof {
    fn call_methods(&mut self, scope: Scope, block: &ItemImpl) {
        for (owner, choice) in instances(scope, block) {
            let prefix = match &block.trait_ {
                None => quote!(<#owner>),
                Some((_, path, _)) if matches!(&*last(path), "Debug" | "Display") => continue,
                Some((_, path, _)) if last(path) == "Drop" => {
                    self.add("drop", quote!(keep(any::<#owner>())));
                    continue;
                }
                Some((_, path, _)) => match scope.spell(&parse_quote!(#path), &choice) {
                    Some(path) => quote!(<#owner as #path>),
                    None => continue,
                },
            };
            for item in &block.items {
                if let ImplItem::Fn(method) = item
                    && is_shipped(&method.attrs)
                    && (block.trait_.is_some() || is_public(&method.vis))
                {
                    let name = &method.sig.ident;
                    self.call(scope, &quote!(#prefix::#name), &method.sig, &choice);
                }
            }
        }
    }

    fn call(&mut self, scope: Scope, path: &TokenStream, signature: &Signature, outer: &Choice) {
        for choice in scope.choices(&signature.generics, outer) {
            let parameters = signature.generics.params.iter().filter_map(|it| match it {
                GenericParam::Type(it) => choice.get(&it.ident),
                GenericParam::Const(it) => choice.get(&it.ident),
                GenericParam::Lifetime(_) => None,
            });
            let arguments = signature.inputs.iter().map(|input| match input {
                FnArg::Typed(it) => argument(scope, signature, &it.ty, &choice),
                FnArg::Receiver(_) => quote!(any()),
            });
            let call = quote!(#path::<#(#parameters),*>(#(#arguments),*));
            let is_lazy = matches!(&signature.output, ReturnType::Type(_, output)
                if matches!(&**output, Type::ImplTrait(it)
                    if traits(&it.bounds).iter().any(|it| last(it).ends_with("Iterator"))));
            let body = if is_lazy { quote!(#call.for_each(keep)) } else { quote!(keep(#call)) };
            self.add(&signature.ident.to_string(), body);
        }
    }

    fn add(&mut self, name: &str, body: TokenStream) {
        let name = format_ident!("{name}_{}", self.calls.len());
        self.items.push(quote!(unsafe fn #name() { #body }));
        self.calls.push(name);
    }

    /// Has `Opaque` implement a trait, provided methods included.
    fn implement(&mut self, scope: Scope, definition: &ItemTrait) {
        let (name, unsafety) = (&definition.ident, &definition.unsafety);
        let path = scope.spell(&parse_quote!(#name), &Choice::new());
        let Some(path) = path.filter(|_| NOT_OPAQUE.iter().all(|it| name != it)) else { return };
        let members = definition.items.iter().map(|item| match item {
            // `Control` insists on this one.
            TraitItem::Type(it) if name == "Registrar" && it.ident == "Key" => {
                quote!(
                    type Key = bellwire_core::transport::mlx5::Keys;
                )
            }
            TraitItem::Type(it) => {
                let (name, chosen) =
                    (&it.ident, scope.stand_ins(&traits(&it.bounds), &Choice::new()).remove(0));
                quote!(type #name = #chosen;)
            }
            TraitItem::Fn(it) => {
                let mut signature = it.sig.clone();
                scope.respell(&Choice::new(), false, |it| it.visit_signature_mut(&mut signature));
                let arguments = signature.inputs.iter().filter_map(|input| match input {
                    FnArg::Typed(it) if !matches!(*it.pat, syn::Pat::Wild(_)) => Some(&it.pat),
                    _ => None,
                });
                quote!(#signature { #(keep(#arguments);)* any() })
            }
            _ => quote!(),
        });
        self.items.push(quote!(#unsafety impl #path for Opaque { #(#members)* }));
    }
}

/// An unknown value for a parameter of type `written`.
fn argument(scope: Scope, signature: &Signature, written: &Type, choice: &Choice) -> TokenStream {
    let needs = match written {
        Type::ImplTrait(it) => traits(&it.bounds),
        Type::Path(it) => it.path.get_ident().map_or(vec![], |it| bounds(&signature.generics, it)),
        _ => vec![],
    };
    for need in needs {
        if let PathArguments::Parenthesized(list) = &need.segments.last().unwrap().arguments {
            let names: Vec<_> = (0..list.inputs.len()).map(|at| format_ident!("a{at}")).collect();
            return quote!(|#(#names),*| { #(keep(#names);)* any() });
        }
        if last(need).ends_with("Iterator") {
            return quote!(core::iter::from_fn(any));
        }
    }
    if written.to_token_stream().to_string().contains("impl ") {
        let written = scope.spell(written, choice);
        return quote!(any::<#written>());
    }
    quote!(any())
}
