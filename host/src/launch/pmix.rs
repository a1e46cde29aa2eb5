//! PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve. Its wire is private, so this loads
//! their library.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{env, mem, ptr};

use super::{Job, Launcher, failure};
use crate::Result;

const LIBRARY: &str = "libpmix.so.2";
const ADDRESS: &CStr = c"bellwire.address";
const WHOLE_JOB: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
const STRING: u16 = 3;
const UINT32: u16 = 14;

/// `pmix_proc_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Process {
    job: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    string: *const c_char,
    uint32: u32,
    widest: [usize; 3],
}

type Status = c_int;
/// An array of `pmix_info_t`, which we never fill.
type Options = *const c_void;

#[derive(Debug)]
struct Calls {
    init: unsafe extern "C" fn(*mut Process, Options, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(*const Process, usize, Options, usize) -> Status,
    get: unsafe extern "C" fn(&Process, *const c_char, Options, usize, &mut *mut Value) -> Status,
    finalize: unsafe extern "C" fn(Options, usize) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Calls {
    /// The library stays loaded, since it starts a thread.
    fn load() -> Result<Self> {
        // An Open MPI with a prefix of its own has its own PMIx, which the loader would not find.
        let beside_mpi = env::var_os("OMPI_LIBDIR_LOC").map(|dir| PathBuf::from(dir).join(LIBRARY));
        let path = beside_mpi.filter(|path| path.exists()).unwrap_or_else(|| LIBRARY.into());
        let path = CString::new(path.into_os_string().into_vec()).map_err(failure)?;
        // SAFETY: the path is a C string, and names the library that the launcher expects us to run.
        // Its plug-ins take symbols from it, so they are global.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        if library.is_null() {
            // SAFETY: this thread's last call to the loader has failed, so there is a message.
            let why = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            return Err(failure(format_args!(
                "cannot load PMIx ({why}); add its directory to LD_LIBRARY_PATH"
            )));
        }
        // SAFETY: the library is open, and each field has the type that PMIx gives its function.
        unsafe {
            Ok(Self {
                init: function(library, c"PMIx_Init")?,
                put: function(library, c"PMIx_Put")?,
                commit: function(library, c"PMIx_Commit")?,
                fence: function(library, c"PMIx_Fence")?,
                get: function(library, c"PMIx_Get")?,
                finalize: function(library, c"PMIx_Finalize")?,
                describe: function(library, c"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, status: Status, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let why = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(failure(format_args!("cannot {action}: {}", why.to_string_lossy())))
    }
}

/// # Safety
///
/// `library` is open for good, and `F` is a pointer to the function's type.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the caller vouches for the handle.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    if address.is_null() {
        return Err(failure(format_args!("{LIBRARY} lacks {name:?}")));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&address) })
}

pub(super) fn join() -> Result<Job> {
    let (calls, mut us) = (Calls::load()?, Process { job: [0; 256], rank: 0 });
    // SAFETY: it fills `us`, and there are no options.
    calls.check(unsafe { (calls.init)(&raw mut us, ptr::null(), 0) }, "reach the PMIx server")?;
    let mut client = Client { calls, us, size: 0 };
    let size = client.look_up(WHOLE_JOB, c"pmix.job.size", "learn the job's size")?;
    client.size = size.number().ok_or_else(|| failure("the job's size is not a number"))?;
    Job::new(us.rank, client.size, client)
}

/// PMIx, from its start until `leave`.
#[derive(Debug)]
struct Client {
    calls: Calls,
    us: Process,
    size: u32,
}

/// A value that PMIx has allocated for us with `malloc`.
struct Found(ptr::NonNull<Value>);

impl Found {
    fn data(&self, kind: u16) -> Option<&Data> {
        // SAFETY: we own it until we are dropped.
        let value = unsafe { self.0.as_ref() };
        (value.kind == kind).then_some(&value.data)
    }

    fn number(&self) -> Option<u32> {
        // SAFETY: the kind names the field.
        self.data(UINT32).map(|data| unsafe { data.uint32 })
    }

    fn string(&self) -> Option<*const c_char> {
        // SAFETY: the kind names the field.
        self.data(STRING).map(|data| unsafe { data.string }).filter(|string| !string.is_null())
    }
}

impl Drop for Found {
    fn drop(&mut self) {
        // SAFETY: both came from `malloc`, and are ours.
        unsafe {
            libc::free(self.string().unwrap_or_default().cast_mut().cast());
            libc::free(self.0.as_ptr().cast());
        }
    }
}

impl Client {
    fn look_up(&self, rank: u32, key: &CStr, action: &str) -> Result<Found> {
        let (owner, mut value) = (Process { rank, ..self.us }, ptr::null_mut());
        // SAFETY: the key is a C string, and there are no options.
        let status = unsafe { (self.calls.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut value) };
        self.calls.check(status, action)?;
        ptr::NonNull::new(value).map(Found).ok_or_else(|| failure(format_args!("cannot {action}")))
    }
}

impl Launcher for Client {
    fn put(&mut self, value: &str) -> Result<()> {
        let text = CString::new(value).map_err(failure)?;
        let value = Value { kind: STRING, data: Data { string: text.as_ptr() } };
        // SAFETY: it copies the key and the value, which outlive the call.
        let status = unsafe { (self.calls.put)(GLOBAL_SCOPE, ADDRESS.as_ptr(), &raw const value) };
        self.calls.check(status, "publish our address")?;
        // SAFETY: PMIx is running.
        self.calls.check(unsafe { (self.calls.commit)() }, "publish our address")
    }

    /// It gathers no values, so a node fetches only those that its ranks ask for.
    fn fence(&mut self) -> Result<()> {
        // SAFETY: an empty list stands for the whole job, and there are no options.
        let status = unsafe { (self.calls.fence)(ptr::null(), 0, ptr::null(), 0) };
        self.calls.check(status, "meet the other ranks")
    }

    fn get(&mut self, rank: u32) -> Result<String> {
        let found = self.look_up(rank, ADDRESS, &format!("find the address of rank {rank}"))?;
        let text = found.string().ok_or_else(|| failure("an address is not text"))?;
        // SAFETY: it is a C string, which `found` keeps.
        Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
    }

    fn nodes(&mut self) -> Result<Option<Vec<u32>>> {
        let node = |rank| self.look_up(rank, c"pmix.nodeid", "find a node").ok()?.number();
        Ok((0..self.size).map(node).collect())
    }

    fn leave(&mut self) -> Result<()> {
        // SAFETY: there are no options.
        self.calls.check(unsafe { (self.calls.finalize)(ptr::null(), 0) }, "leave the job")
    }
}
