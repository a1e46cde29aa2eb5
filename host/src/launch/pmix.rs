//! PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve. Its wire is private, so this loads
//! their library.

use std::collections::HashMap;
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
const BOOL: u16 = 1;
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
    flag: bool,
    string: *const c_char,
    uint32: u32,
    widest: [usize; 3],
}

/// `pmix_info_t`.
#[repr(C)]
struct Directive {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Directive {
    fn enable(name: &CStr) -> Self {
        let key = std::array::from_fn(|at| name.to_bytes().get(at).copied().unwrap_or(0));
        Self { key, flags: 0, value: Value { kind: BOOL, data: Data { flag: true } } }
    }
}

type Status = c_int;
type Options = *const Directive;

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

    fn text(&self) -> Option<String> {
        // SAFETY: it is a C string, which we keep.
        self.string().map(|string| unsafe { CStr::from_ptr(string) }.to_string_lossy().into())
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

    /// It brings every value to every node. Slurm serves a node's values only until its last rank has
    /// ended, and a later request for one hangs.
    fn fence(&mut self) -> Result<()> {
        let collect = Directive::enable(c"pmix.collect");
        // SAFETY: an empty list stands for the whole job, and the one option outlives the call.
        let status = unsafe { (self.calls.fence)(ptr::null(), 0, &raw const collect, 1) };
        self.calls.check(status, "meet the other ranks")
    }

    fn get(&mut self, rank: u32) -> Result<String> {
        let found = self.look_up(rank, ADDRESS, &format!("find the address of rank {rank}"))?;
        found.text().ok_or_else(|| failure("an address is not text"))
    }

    /// By name, since Slurm tells a rank the number of no node but its own.
    fn nodes(&mut self) -> Result<Option<Vec<u32>>> {
        let mut lowest = HashMap::new();
        let node = |rank| {
            let name = self.look_up(rank, c"pmix.hname", "find a node").ok()?.text()?;
            Some(*lowest.entry(name).or_insert(rank))
        };
        Ok((0..self.size).map(node).collect())
    }

    fn leave(&mut self) -> Result<()> {
        // SAFETY: there are no options.
        self.calls.check(unsafe { (self.calls.finalize)(ptr::null(), 0) }, "leave the job")
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const NOT_FOUND: Status = -46;

    thread_local! {
        static HAS_COLLECTED: Cell<bool> = const { Cell::new(false) };
    }

    /// It reads the option by the offsets of PMIx's header.
    unsafe extern "C" fn fence(_: *const Process, _: usize, first: Options, len: usize) -> Status {
        // SAFETY: there is an option, with a C string as its key and a flag as its value.
        HAS_COLLECTED.set(
            len == 1
                && unsafe {
                    let value = first.byte_add(516usize.next_multiple_of(align_of::<usize>()));
                    CStr::from_ptr(first.cast()) == c"pmix.collect"
                        && value.cast::<u16>().read() == 1
                        && value.byte_add(align_of::<usize>()).cast::<u8>().read() == 1
                },
        );
        0
    }

    /// Slurm's answers to rank 0, with ranks dealt out to two nodes, once the other node has ended.
    unsafe extern "C" fn get(
        owner: &Process,
        key: *const c_char,
        _: Options,
        _: usize,
        found: &mut *mut Value,
    ) -> Status {
        let is_local = owner.rank.is_multiple_of(2);
        // SAFETY: the key is a C string.
        let text = match unsafe { CStr::from_ptr(key) }.to_bytes() {
            b"pmix.hname" => [c"there", c"here"][usize::from(is_local)],
            b"bellwire.address" if is_local || HAS_COLLECTED.get() => c"00",
            _ => return NOT_FOUND,
        };
        // SAFETY: the new memory has room for a value.
        unsafe {
            *found = libc::malloc(size_of::<Value>()).cast();
            found.write(Value { kind: STRING, data: Data { string: libc::strdup(text.as_ptr()) } });
        }
        0
    }

    #[test]
    fn under_slurm_a_rank_knows_every_node_and_the_addresses_of_those_that_have_ended() {
        extern "C" fn init(_: *mut Process, _: Options, _: usize) -> Status {
            0
        }
        extern "C" fn put(_: u8, _: *const c_char, _: *const Value) -> Status {
            0
        }
        extern "C" fn commit() -> Status {
            0
        }
        extern "C" fn finalize(_: Options, _: usize) -> Status {
            0
        }
        extern "C" fn describe(_: Status) -> *const c_char {
            c"not found".as_ptr()
        }
        let calls = Calls { init, put, commit, fence, get, finalize, describe };
        let mut client = Client { calls, us: Process { job: [0; 256], rank: 0 }, size: 5 };
        client.fence().unwrap();
        assert_eq!(client.nodes().unwrap().unwrap(), [0, 1, 0, 1, 0]);
        assert_eq!(client.get(1).unwrap(), "00");
    }
}
