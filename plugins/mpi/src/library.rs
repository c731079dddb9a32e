//! Opens Open MPI, or MPICH or a library with its ABI, at run time.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};

use fp8_sdk::{Error, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// A pointer in Open MPI, and an `int` in MPICH. On little-endian 64-bit Linux this passes as either, and one that starts
/// at zero can receive either.
pub type Handle = usize;
type From = *const c_void;
type To = *mut c_void;

const OPEN_MPI: &[&str] = &["libmpi.so.40"];
const MPICH: &[&str] = &["libmpi.so.12", "libmpich.so.12"];

macro_rules! bind {
    ($(const $constant:ident = $symbol:literal | $number:literal;)* $(fn $name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Mpi {
            $(pub $constant: Handle,)*
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        /// # Safety
        /// It is one of the two MPIs.
        unsafe fn bind(library: &Library) -> std::result::Result<Mpi, libloading::Error> {
            // SAFETY: these are the types that both headers give them.
            unsafe {
                Ok(Mpi {
                    $($constant: library.get::<*mut c_void>($symbol).map_or($number, |global| *global as Handle),)*
                    $($name: *library.get(stringify!($name))?,)*
                })
            }
        }
    };
}

// A constant is the address of a global in Open MPI, and else MPICH's number.
bind! {
    const WORLD = "ompi_mpi_comm_world" | 0x4400_0000;
    const BYTE = "ompi_mpi_byte" | 0x4C00_010D;
    const INT = "ompi_mpi_int" | 0x4C00_0405;
    const FLOAT = "ompi_mpi_float" | 0x4C00_040A;
    const MAX = "ompi_mpi_op_max" | 0x5800_0001;
    const SUM = "ompi_mpi_op_sum" | 0x5800_0003;
    const ERRORS_RETURN = "ompi_mpi_errors_return" | 0x5400_0001;
    fn MPI_Init_thread(*mut c_int, *mut *mut *mut c_char, c_int, *mut c_int);
    fn MPI_Finalize();
    fn MPI_Error_string(c_int, *mut c_char, *mut c_int);
    fn MPI_Comm_set_errhandler(Handle, Handle);
    fn MPI_Comm_rank(Handle, *mut c_int);
    fn MPI_Comm_size(Handle, *mut c_int);
    fn MPI_Comm_split(Handle, c_int, c_int, *mut Handle);
    fn MPI_Comm_free(*mut Handle);
    fn MPI_Allreduce(From, To, c_int, Handle, Handle, Handle);
    fn MPI_Reduce_scatter(From, To, *const c_int, Handle, Handle, Handle);
    fn MPI_Allgatherv(From, c_int, Handle, To, *const c_int, *const c_int, Handle, Handle);
    fn MPI_Isend(From, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    fn MPI_Irecv(To, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    fn MPI_Wait(*mut Handle, To);
}

impl Mpi {
    /// Loads for good the library whose launcher started this process, or else the first that there is.
    pub fn open() -> Result<&'static Self> {
        let files = match ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].map(|name| env::var_os(name).is_some()) {
            [false, true] => [MPICH, OPEN_MPI].concat(),
            _ => [OPEN_MPI, MPICH].concat(),
        };
        // SAFETY: these are MPI's libraries by name, from the loader's path. Their own plugins need their symbols.
        let library = files.iter().find_map(|&file| unsafe { Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL) }.ok());
        let library = library.ok_or_else(|| {
            let file = files[0];
            Error::unavailable(format!("MPI ({file}) was not found; install it, or add its folder to LD_LIBRARY_PATH"))
        })?;
        // SAFETY: its name says so.
        let mpi = unsafe { bind(Box::leak(Box::new(library))) };
        Ok(Box::leak(Box::new(mpi.map_err(|error| Error::unavailable(format!("MPI is too old: {error}")))?)))
    }

    /// `what` completes "cannot ...".
    pub fn check(&self, what: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = [0u8; 1024];
        // SAFETY: neither library writes more than 512 bytes.
        unsafe { (self.MPI_Error_string)(code, text.as_mut_ptr().cast(), &mut 0) };
        let reason = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Err(Error::failed(format!("MPI cannot {what}: {}", reason.lines().next().unwrap_or_default())))
    }
}
