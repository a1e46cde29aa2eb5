//! Writes a call to every public function, so that none can be forgotten.

mod calls;
mod source;
mod stand_ins;

use std::path::Path;
use std::{env, fs};

fn main() {
    let crates: &[_] = match env::var_os("CARGO_FEATURE_PLANTED") {
        Some(_) => &[("planted", "planted/src")],
        None => &[("bellwire_hal", "../../hal/src"), ("bellwire_core", "../src")],
    };
    for (_, directory) in crates {
        println!("cargo::rerun-if-changed={directory}");
    }
    let source = source::Source::read(crates);
    let out = Path::new(&env::var_os("OUT_DIR").unwrap()).join("calls.rs");
    fs::write(out, calls::write(&source)).unwrap();
}
