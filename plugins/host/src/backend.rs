//! A backend's table, checked once, and the choice among the built-in ones.

use std::cmp::Reverse;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::{fmt, ptr};

use fp8_core::abi::{self, DeviceOptions, Status};

use crate::{Device, Error, ErrorKind, Result};

/// The size of the table in version 1.0, which every later table starts with.
const FIRST_TABLE_SIZE: usize = std::mem::offset_of!(abi::Backend, launch) + size_of::<usize>();
const MAX_DEVICES: u32 = 1024;

/// Calls a function of a backend's table, and turns its status into a `Result`.
macro_rules! call {
    ($backend:expr, $function:ident($($argument:expr),*)) => {
        $backend.outcome(($backend.table.$function.expect("checked when the table was read"))($($argument),*))
    };
}
pub(crate) use call;

/// A kind of device, built in or loaded from a plugin.
#[derive(Clone, Copy)]
pub struct Backend {
    pub(crate) table: abi::Backend,
    name: &'static str,
}

/// The device that [`Backend::auto`] chose.
#[derive(Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The device, open.
    pub device: Device,
    /// The name of each backend that would have been preferred, and why it could not be used.
    pub passed_over: Vec<(&'static str, Error)>,
}

impl Backend {
    /// The backends that are linked into this program, the most preferred first.
    pub fn built_in() -> Vec<Self> {
        // SAFETY: the SDK built these tables.
        let read = |entry: &'static fp8_sdk::BuiltIn| unsafe { Self::from_table(entry.table()) }.ok();
        let mut backends: Vec<_> = inventory::iter::<fp8_sdk::BuiltIn>.into_iter().filter_map(read).collect();
        backends.sort_by_key(|backend| (Reverse(backend.table.priority), backend.name));
        backends
    }

    /// The built-in backend of this name, in any case.
    pub fn named(name: &str) -> Result<Self> {
        let backends = Self::built_in();
        backends.iter().copied().find(|backend| backend.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names = backends.iter().map(Self::name).collect::<Vec<_>>().join(", ");
            let message = format!("there is no backend `{name}`; choose one of {names}, or give a plugin's path");
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// Opens the first device of the most preferred built-in backend that can honour `options`.
    pub fn auto(options: &DeviceOptions) -> Result<Choice> {
        let mut passed_over = Vec::new();
        for backend in Self::built_in() {
            match backend.open(0, options) {
                Ok(device) if device.info().simulated.is_set() => {
                    let why = format!("{} is software that stands in for a GPU", device.info().name);
                    passed_over.push((backend.name, Error::new(ErrorKind::Unavailable, why)));
                }
                Ok(device) => return Ok(Choice { device, passed_over }),
                Err(error) => passed_over.push((backend.name, error)),
            }
        }
        let reasons: String = passed_over.iter().map(|(name, error)| format!("; {name}: {error}")).collect();
        Err(Error::new(ErrorKind::Unavailable, format!("no built-in backend has a device{reasons}")))
    }

    /// Reads a table of any minor version.
    ///
    /// # Safety
    /// `table` is null or starts with two `u32` versions. If the major one is ours, the table is as long as it says and
    /// keeps the ABI's contract until the program ends.
    pub unsafe fn from_table(table: *const abi::Backend) -> Result<Self> {
        let bad = |message: String| Err(Error::new(ErrorKind::BadPlugin, message));
        if table.is_null() {
            return bad("it gave no table; rebuild the plugin".into());
        }
        // SAFETY: the caller's promise.
        let [major, minor] = unsafe { table.cast::<[u32; 2]>().read() };
        if major != abi::MAJOR {
            let (ours, our_minor) = (abi::MAJOR, abi::MINOR);
            return bad(format!(
                "it is for ABI {major}.{minor}, and this program speaks {ours}.{our_minor}; use a build for ABI {ours}.x"
            ));
        }
        // SAFETY: the caller's promise. All zeros are a valid table.
        let table = unsafe {
            let size = (&raw const (*table).size).read() as usize;
            if size < FIRST_TABLE_SIZE {
                return bad(format!(
                    "its table has {size} bytes, and ABI {major}.0 has {FIRST_TABLE_SIZE}; rebuild it"
                ));
            }
            known_part(table, size)
        };
        if let Some(function) = missing_function(&table) {
            return bad(format!("its table lacks `{function}`, which every backend must have"));
        }
        // SAFETY: a name that is not null is constant text.
        match (!table.name.is_null()).then(|| unsafe { CStr::from_ptr(table.name) }.to_str()) {
            Some(Ok(name)) => Ok(Self { table, name }),
            _ => bad("its table has no name in UTF-8".into()),
        }
    }

    /// What users call it, such as `cuda`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The minor version of the ABI beyond which it is asked for nothing.
    pub(crate) fn implements(&self) -> u64 {
        if self.table.implements == 0 { 2 } else { self.table.implements }
    }

    /// How many devices it has. A missing driver is an error that names the remedy.
    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: `count` is a place for the result.
        unsafe { call!(self, device_count(&mut count)) }?;
        if count > MAX_DEVICES {
            let message = format!("{} claims {count} devices, and the limit is {MAX_DEVICES}", self.name);
            return Err(Error::new(ErrorKind::BadPlugin, message));
        }
        Ok(count)
    }

    /// Whether its devices can [join](crate::Ranks::join) those of other processes.
    pub fn has_collectives(&self) -> bool {
        !self.table.collectives.is_null()
    }

    /// Opens one of its devices.
    pub fn open(&self, ordinal: u32, options: &DeviceOptions) -> Result<Device> {
        Device::open(*self, ordinal, options, None)
    }

    pub(crate) fn outcome(&self, status: Status) -> Result<()> {
        if status == Status::OK {
            return Ok(());
        }
        // SAFETY: the text is null, or lasts until this thread's next call.
        let message = unsafe {
            let text = self.table.last_error.map(|last_error| last_error()).filter(|text| !text.is_null());
            text.map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        Err(Error::from_status(status, message.unwrap_or_else(|| format!("{} gave status {}", self.name, status.0))))
    }
}

/// A table of any version as one of ours, in which what an older one lacks is absent.
///
/// # Safety
/// `table` has `size` bytes, and zero is valid in every field of a `T`.
pub(crate) unsafe fn known_part<T>(table: *const T, size: usize) -> T {
    let mut ours = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise.
    unsafe {
        ptr::copy_nonoverlapping(table.cast::<u8>(), ours.as_mut_ptr().cast(), size.min(size_of::<T>()));
        ours.assume_init()
    }
}

fn missing_function(table: &abi::Backend) -> Option<&'static str> {
    macro_rules! first_missing {
        ($($function:ident)*) => { None$(.or(table.$function.is_none().then_some(stringify!($function))))* };
    }
    first_missing!(
        last_error device_count open close info allocate free upload download create_stream destroy_stream wait
        record_event destroy_event follow_event elapsed prepare release launch
    )
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Backend({}, ABI {}.{})", self.name, self.table.major, self.table.minor)
    }
}
