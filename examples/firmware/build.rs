//! Gives the linker the board's memory map, and then its runtime's script.

use std::env;

fn main() {
    let arch = env::var("CARGO_CFG_TARGET_ARCH").unwrap();
    let runtime = match (&*arch, &*env::var("CARGO_CFG_TARGET_OS").unwrap()) {
        ("riscv64", "none") => "link.x",
        ("aarch64", "none") => "image.ld",
        _ => return println!("cargo::error=this is a bare-metal image: build it with ./run"),
    };
    println!("cargo::rerun-if-changed=link");
    println!("cargo::rustc-link-arg=-T{}/link/{arch}.ld", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rustc-link-arg=-T{runtime}");
}
