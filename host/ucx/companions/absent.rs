//! Functions that are there only for the loader. Clients bind every symbol as they start, whether or not
//! they would ever call it.

/// Exports functions that say what has been called, and abort. They read no argument and do not return,
/// so they stand for a function of any type.
macro_rules! absent {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ! {
            eprintln!(
                "bellwire: {} is an internal of UCX's, which Bellwire does not have. Preload libucp \
                 alone, so that the program gets UCX's own libucs, libucm and libuct",
                stringify!($name),
            );
            std::process::abort()
        }
    )*};
}
