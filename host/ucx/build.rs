//! Gives a library the name by which programs ask the loader for UCX's. The companions share this.

fn main() {
    let package = std::env::var("CARGO_PKG_NAME").expect("Cargo sets it");
    let name = package.strip_prefix("bellwire-ucx-").unwrap_or("ucp");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,lib{name}.so.0");
    // Clients unload their plug-ins, and with them this, while its threads and fork handlers live on.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=Cargo.toml");
}
