//! Turns a Rust trait into an fp8 backend, built in or loadable.
//!
//! Implement [`Backend`]. Then [`register!`] it in the crate that defines it, which builds it into any program that
//! links that crate, and [`export!`] it from a `cdylib`, which makes it a plugin. Both give the host the same C table.
//! Both take, as a second argument, the [`Collectives`] of a backend that has some.

mod backend;
mod collectives;
mod error;
mod table;

pub use backend::Backend;
pub use collectives::{Collectives, table_with};
pub use error::{Error, Result};
pub use table::table;

#[doc(hidden)]
pub mod __private {
    pub use abi_stable::type_layout::TypeLayout;
    pub use fp8_core::abi;
    pub use inventory;

    pub use crate::table::{guard, last_error};
}

/// A backend that is linked into the program. The host finds these through `inventory`.
#[doc(hidden)]
pub struct BuiltIn(fp8_core::abi::Backend);

impl BuiltIn {
    /// The entry of `B`. There is no other way to make one, so safe code cannot register a table that lies.
    pub const fn new<B: Backend>() -> Self {
        Self(table::<B>())
    }

    /// The entry of a backend that has collectives.
    pub const fn with<B: Backend, C: Collectives<Backend = B>>() -> Self {
        Self(table_with::<B, C>())
    }

    /// Its table.
    pub fn table(&self) -> &fp8_core::abi::Backend {
        &self.0
    }
}

inventory::collect!(BuiltIn);

/// Builds a backend into every program that links this crate, and names it with `use the_crate as _;`.
#[macro_export]
macro_rules! register {
    ($backend:ty) => {
        $crate::__private::inventory::submit! { $crate::BuiltIn::new::<$backend>() }
    };
    ($backend:ty, $collectives:ty) => {
        $crate::__private::inventory::submit! { $crate::BuiltIn::with::<$backend, $collectives>() }
    };
}

/// Exports a backend from a `cdylib`. A library holds one, since the symbols have fixed names.
#[macro_export]
macro_rules! export {
    ($backend:ty) => {
        $crate::export!(@table $crate::table::<$backend>());
    };
    ($backend:ty, $collectives:ty) => {
        $crate::export!(@table $crate::table_with::<$backend, $collectives>());
    };
    (@table $table:expr) => {
        /// The plugin's table.
        #[unsafe(no_mangle)]
        pub extern "C" fn fp8_backend() -> *const $crate::__private::abi::Backend {
            static TABLE: $crate::__private::abi::Backend = $table;
            &TABLE
        }

        /// The layout of the types that the plugin was built with.
        #[unsafe(no_mangle)]
        pub extern "C" fn fp8_backend_layout() -> &'static $crate::__private::TypeLayout {
            $crate::__private::abi::layout()
        }
    };
}
