//! Prints `include/bellwire.h` as the library's source now has it.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let config =
        cbindgen::Config::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/cbindgen.toml"))?;
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../src/lib.rs");
    let header = cbindgen::Builder::new().with_config(config).with_src(source).generate()?;
    header.write(std::io::stdout());
    Ok(())
}
