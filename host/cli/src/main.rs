//! The `bellwire` command. Its code is a library so that it compiles while `bellwire` still does.

fn main() -> std::process::ExitCode {
    bellwire_cli::main()
}
