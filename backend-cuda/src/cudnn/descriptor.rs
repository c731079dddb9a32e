//! The objects of cuDNN's backend API, which are all bags of typed attributes.

use std::ffi::{CStr, c_void};
use std::slice;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::{self, cudnnBackendAttributeName_t as Attribute, cudnnBackendDescriptorType_t, cudnnStatus_t};
use fp8_sdk::{Error, Result};

use crate::driver::{Check, returned};
use crate::functions;

impl Check for cudnnStatus_t {
    fn check(self, what: &str) -> Result<()> {
        if self == Self::CUDNN_STATUS_SUCCESS {
            return Ok(());
        }
        let mut text = [0u8; 400];
        // SAFETY: the last byte stays zero.
        unsafe { functions::cudnnGetLastErrorString(text.as_mut_ptr().cast(), text.len() - 1) };
        let reason = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        Err(Error::failed(format!("cuDNN cannot {what}: {self:?} {}", reason.lines().next().unwrap_or(""))))
    }
}

/// A Rust type that has the layout of one of the API's attribute types.
pub(super) trait Value {
    const TYPE: Type;
}

macro_rules! values {
    ($($type:ty => $name:ident,)*) => {$(
        impl Value for $type {
            const TYPE: Type = $name;
        }
    )*};
}

/// A device or host address.
#[repr(transparent)]
pub(super) struct Pointer(pub u64);

/// A descriptor as the value of another's attribute.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Link(pub *mut c_void);

values! {
    bool => CUDNN_TYPE_BOOLEAN,
    u64 => CUDNN_TYPE_INT64,
    f64 => CUDNN_TYPE_DOUBLE,
    Pointer => CUDNN_TYPE_VOID_PTR,
    Link => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    sys::cudnnHandle_t => CUDNN_TYPE_HANDLE,
    sys::cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    sys::cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    sys::cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
}

pub(super) struct Descriptor(sys::cudnnBackendDescriptor_t);

// SAFETY: descriptors belong to no thread, and are not changed once they are finished.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    pub fn new(kind: cudnnBackendDescriptorType_t) -> Result<Self> {
        // SAFETY: the call writes its result.
        unsafe { returned("make a descriptor", |made| functions::cudnnBackendCreateDescriptor(kind, made)) }.map(Self)
    }

    pub fn link(&self) -> Link {
        Link(self.0)
    }

    pub fn set<T: Value>(self, attribute: Attribute, value: T) -> Result<Self> {
        self.set_all(attribute, slice::from_ref(&value))
    }

    pub fn set_some<T: Value>(self, attribute: Attribute, value: Option<T>) -> Result<Self> {
        match value {
            Some(value) => self.set(attribute, value),
            None => Ok(self),
        }
    }

    pub fn set_all<T: Value>(self, attribute: Attribute, values: &[T]) -> Result<Self> {
        // SAFETY: the values have the stated type and count.
        unsafe {
            functions::cudnnBackendSetAttribute(self.0, attribute, T::TYPE, values.len() as i64, values.as_ptr().cast())
        }
        .check("take an attribute")
        .map(|()| self)
    }

    pub fn finish(self) -> Result<Self> {
        // SAFETY: the descriptor is live, and so are those that it links to.
        unsafe { functions::cudnnBackendFinalize(self.0) }.check("build this attention").map(|()| self)
    }

    /// Fills the start of `values`, and returns how many there are.
    pub fn get<T: Value>(&self, attribute: Attribute, values: &mut [T]) -> Result<usize> {
        let (room, to) = (values.len() as i64, values.as_mut_ptr().cast());
        // SAFETY: there is room for the stated type and count.
        unsafe {
            returned("read an attribute", |count| {
                functions::cudnnBackendGetAttribute(self.0, attribute, T::TYPE, room, count, to)
            })
        }
        .map(|count| count.clamp(0, room) as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { functions::cudnnBackendDestroyDescriptor(self.0) };
    }
}
