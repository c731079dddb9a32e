//! The emulator as a runtime for the portable kernels' launch code.

use std::any::TypeId;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use fp8_backend_gpu::{Geometry, Kernel, Runtime};
use fp8_core::abi::Stream;
use fp8_sdk::Result;

use crate::{Chip, Program, Target};

pub(crate) struct Fibers<C>(Mutex<HashMap<Kernel, Arc<Program>>>, PhantomData<C>);

impl<C> Default for Fibers<C> {
    fn default() -> Self {
        Self(Mutex::default(), PhantomData)
    }
}

impl<C: Chip> Runtime for Fibers<C> {
    /// With the threads of a block.
    type Loaded = (Arc<Program>, u32);

    fn geometry(&self) -> Geometry {
        let (lanes, shared_bytes) = (C::TARGET.lanes(), C::TARGET.shared_bytes());
        // So few multiprocessors that small cases fall on both sides of what is decided by their number.
        Geometry { lanes, multiprocessors: 2, shared_bytes, mx: C::TARGET != Target::Gfx942 }
    }

    fn load(&self, kernel: &Kernel) -> Result<Self::Loaded> {
        let mut loaded = self.0.lock().unwrap();
        if !loaded.contains_key(kernel) {
            crate::LOADED.lock().unwrap().push((TypeId::of::<C>(), kernel.clone()));
            let binary = C::TARGET.compile(&C::edit(C::TARGET.source(kernel)))?;
            // SAFETY: it was just compiled.
            loaded.insert(kernel.clone(), Arc::new(unsafe { Program::load(&binary, C::TARGET) }?));
        }
        Ok((loaded[kernel].clone(), kernel.threads()))
    }

    unsafe fn launch(&self, _: Stream, (program, threads): &Self::Loaded, blocks: u32, arguments: &[u8]) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { program.run(blocks, *threads, arguments) }
    }
}
