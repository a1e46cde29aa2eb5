//! The library's version, and contexts.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bellwire::{Error, Settings, TransportKind};

use crate::abi::*;
use crate::config::Config;
use crate::request::{ClientArea, REQUEST_BYTES};
use crate::status::Status;
use crate::text::{File, Name};

pub(crate) struct Context {
    pub(crate) host: bellwire::Context,
    pub(crate) client_area: ClientArea,
    name: Name,
    /// What the caller asked for. Any context may be shared.
    thread_mode: u32,
}

/// What UCX calls a transport. Open MPI picks UCP unasked only if it sees one of UCX's names for RDMA.
pub(crate) fn transport_name(kind: TransportKind) -> &'static CStr {
    match kind {
        TransportKind::Loopback => c"self",
        TransportKind::Shm => c"shm",
        TransportKind::Tcp => c"tcp",
        TransportKind::Mlx5 => c"rc_mlx5",
        _ => c"rc_verbs",
    }
}

/// As in UCX, a list such as `UCX_TLS=rc,sm` serves a machine without RDMA too, as far as it can.
fn open(settings: Settings) -> bellwire::Result<bellwire::Context> {
    let is = |key, value| settings.list().any(|it| it.key == key && it.value == value);
    match bellwire::Context::with_settings(settings.clone()) {
        Err(error @ Error::Unsupported { .. })
            if is("transports", "loopback,shm,mlx5,verbs")
                && is("rdma_devices", "all")
                && is("mlx5", "off") =>
        {
            log::warn!("only this machine can be reached, since {error}");
            bellwire::Context::with_settings(
                settings.transports([TransportKind::Loopback, TransportKind::Shm]),
            )
        }
        opened => opened,
    }
}

/// Warns once if a GPU's runtime is loaded, since the program may then send from its memory.
pub(crate) fn look_for_gpus() {
    extern "C" fn look(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, whose name is a string.
        let path = unsafe { CStr::from_ptr((*object).dlpi_name) }.to_string_lossy();
        let file = path.rsplit('/').next().unwrap_or_default();
        let runtimes = ["libcuda.so", "libcudart.so", "libamdhip64.so", "libze_loader.so"];
        let is_gpu = runtimes.iter().any(|name| file.starts_with(name));
        if is_gpu && !HAS_WARNED.swap(true, Relaxed) {
            log::warn!("{file} is loaded, but only host memory can be sent: a GPU's will crash");
        }
        is_gpu.into()
    }
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    // SAFETY: `look` needs no data.
    unsafe { libc::dl_iterate_phdr(Some(look), std::ptr::null_mut()) };
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<u32>, minor: Out<u32>, release: Out<u32>) {
    major.write(UCP_API_MAJOR);
    minor.write(UCP_API_MINOR);
    release.write(0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(mut attr: Output<ucp_lib_attr_t>) -> Status {
    fill(attr.max_thread_level(), UCS_THREAD_MODE_MULTI);
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    major: u32,
    minor: u32,
    params: Input<ucp_params_t>,
    config: Option<&Config>,
    out: Out<Box<Context>>,
) -> Status {
    crate::logging::start();
    Status::of(|| {
        if major != UCP_API_MAJOR || minor > UCP_API_MINOR {
            log::warn!("the program was built for UCP {major}.{minor}, and this is 1.22");
        }
        if params.features().unwrap_or(0) & UCP_FEATURE_DEVICE != 0 {
            return Err(Status::UNSUPPORTED.because("UCP_FEATURE_DEVICE needs a GPU"));
        }
        let client_area = ClientArea::new(params)?;
        let settings = match config {
            Some(config) => config.settings()?,
            None => Config::read(None, None)?.settings()?,
        };
        look_for_gpus();
        let is_shared = params.mt_workers_shared().is_some_and(|is_shared| is_shared != 0);
        out.write(Box::new(Context {
            host: open(settings)?,
            client_area,
            name: Name::new(params.name(), crate::worker::serial_name),
            thread_mode: if is_shared { UCS_THREAD_MODE_MULTI } else { UCS_THREAD_MODE_SINGLE },
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(_context: Option<Box<Context>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, mut attr: Output<ucp_context_attr_t>) -> Status {
    fill(attr.request_size(), REQUEST_BYTES);
    fill(attr.thread_mode(), context.thread_mode);
    fill(attr.memory_types(), 1 << UCS_MEMORY_TYPE_HOST);
    fill(attr.name(), context.name);
    fill(attr.device_counter_size(), size_of::<u64>());
    Status::OK
}

/// Open MPI reads the lines of resources, and goes by their form.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: &Context, file: File) {
    file.describe(&format!(
        "UCP context {}, on Bellwire {}",
        context.name,
        env!("CARGO_PKG_VERSION")
    ));
    let lines = (0..).zip(bellwire::raw::devices(&context.host)).map(|(index, (kind, device))| {
        let transport = transport_name(kind).to_string_lossy();
        format!("resource {index} : md {index} dev {index} flags -- {transport}/{device}\n")
    });
    file.describe(&lines.collect::<String>());
}
