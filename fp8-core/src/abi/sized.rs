//! Reading and writing structs that may be longer or shorter on the other side.

use core::mem::MaybeUninit;
use core::{fmt, ptr, slice};

/// No struct of the ABI will grow past this, so a larger size is garbage and nothing is read behind it.
const MAX_SIZE: u64 = 4096;

/// A struct that later versions may extend at its end.
///
/// # Safety
/// It is `repr(C)` without padding, starts with its size in bytes as a `u64`, and any bytes make a valid value.
pub unsafe trait Growable: Copy {}

/// Why the other side's struct could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecodeError {
    /// It asks for something that this version does not know.
    Unknown,
    /// A pointer is null, or a size is absurd.
    Malformed,
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unknown => "the request uses an op or a field from a newer version of the ABI",
            Self::Malformed => "the request has a null pointer or an impossible size",
        })
    }
}

impl core::error::Error for DecodeError {}

/// Reads a struct of any version. Fields that it lacks are zero; fields that we lack must be.
///
/// # Safety
/// `from` is null, or points to as many readable bytes as its first `u64` says.
pub unsafe fn read_sized<T: Growable>(from: *const T) -> Result<T, DecodeError> {
    // SAFETY: the caller's promise; any bytes are a valid `T`.
    unsafe { read_bytes(from).map(|value| value.assume_init()) }
}

/// [`read_sized`] for a struct that is not valid until it has been checked.
pub(super) unsafe fn read_bytes<T>(from: *const T) -> Result<MaybeUninit<T>, DecodeError> {
    // SAFETY: the caller's promise.
    let theirs = unsafe { slice::from_raw_parts(from.cast::<u8>(), size_at(from)?) };
    let (known, unknown) = theirs.split_at(theirs.len().min(size_of::<T>()));
    if unknown.iter().any(|&byte| byte != 0) {
        return Err(DecodeError::Unknown);
    }
    let mut ours = MaybeUninit::<T>::zeroed();
    // SAFETY: `known` is no longer than a `T`, which starts with a `u64`.
    unsafe {
        ptr::copy_nonoverlapping(known.as_ptr(), ours.as_mut_ptr().cast(), known.len());
        ours.as_mut_ptr().cast::<u64>().write(size_of::<T>() as u64);
    }
    Ok(ours)
}

/// Fills a struct of any version with as much of `value` as it has room for. Its size stays as it is.
///
/// # Safety
/// `to` is null, or points to as many writable bytes as its first `u64` says.
pub unsafe fn write_sized<T: Growable>(to: *mut T, value: &T) -> Result<(), DecodeError> {
    // SAFETY: the caller's promise; no more is copied than both structs have.
    unsafe {
        let shared = size_at(to)?.min(size_of::<T>());
        ptr::copy_nonoverlapping(ptr::from_ref(value).cast::<u8>().add(8), to.cast::<u8>().add(8), shared - 8);
    }
    Ok(())
}

unsafe fn size_at<T>(pointer: *const T) -> Result<usize, DecodeError> {
    // SAFETY: a pointer that is not null leads to a size, as the caller promised.
    match unsafe { pointer.cast::<u64>().as_ref() } {
        Some(&size @ 8..=MAX_SIZE) => Ok(size as usize),
        _ => Err(DecodeError::Malformed),
    }
}
