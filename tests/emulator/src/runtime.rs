//! The emulator as a runtime for the portable kernels' launch code.

use std::any::TypeId;
use std::marker::PhantomData;
use std::sync::Arc;

use fp8_backend_gpu::{Geometry, Kernel, ModuleCache, Runtime};
use fp8_core::abi::Stream;
use fp8_sdk::Result;

use crate::{Chip, Program};

pub(crate) struct Fibers<C>(ModuleCache<Program>, PhantomData<C>);

impl<C> Default for Fibers<C> {
    fn default() -> Self {
        Self(ModuleCache::default(), PhantomData)
    }
}

impl<C: Chip> Runtime for Fibers<C> {
    /// With the threads of a block.
    type Loaded = (Arc<Program>, u32);

    fn geometry(&self) -> Geometry {
        C::TARGET.geometry()
    }

    fn load(&self, kernel: &Kernel) -> Result<Self::Loaded> {
        let source = C::TARGET.source(kernel);
        let program = self.0.get_or_load(&source, || {
            crate::LOADED.lock().unwrap().push((TypeId::of::<C>(), kernel.clone()));
            let binary = C::TARGET.compile(&C::edit(source.clone()))?;
            // SAFETY: it was just compiled.
            unsafe { Program::load(&binary, C::TARGET) }
        })?;
        Ok((program, kernel.threads()))
    }

    unsafe fn launch(&self, _: Stream, (program, threads): &Self::Loaded, blocks: u32, arguments: &[u8]) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { program.run(blocks, *threads, arguments) }
    }
}
