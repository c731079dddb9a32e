//! A buffer with memory of its own.

use std::sync::Arc;

use ash::vk::{self, BufferUsageFlags as Usage, MemoryPropertyFlags as Flags};
use fp8_core::abi::Status;
use fp8_sdk::{Error, Result};

use crate::context::{Check, Context};

/// No device needs a binding to start at a multiple of more than this.
pub(crate) const ALIGNMENT: u64 = 256;

pub(crate) struct Allocation {
    context: Arc<Context>,
    pub buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    pub bytes: u64,
}

impl Allocation {
    pub fn on_device(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        Self::new(context, bytes, &[Flags::DEVICE_LOCAL])
    }

    /// Also gives its address, which is good for as long as it lives.
    pub fn on_host(context: &Arc<Context>, bytes: u64) -> Result<(Self, *mut u8)> {
        let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let made = Self::new(context, bytes, &[visible | Flags::HOST_CACHED, visible])?;
        // SAFETY: the memory is visible to the host, and mapped once.
        let address = unsafe { context.map_memory(made.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()) };
        Ok((made, address.check("map memory")?.cast()))
    }

    /// Takes the first of the `kinds` of memory that the device has.
    fn new(context: &Arc<Context>, bytes: u64, kinds: &[Flags]) -> Result<Self> {
        let (bytes, limit) = (bytes.max(1).next_multiple_of(ALIGNMENT), context.max_allocation);
        if bytes > limit {
            let problem = format!("the Vulkan driver allocates at most {} MiB at once", limit >> 20);
            return Err(Error::new(Status::OUT_OF_MEMORY, problem));
        }
        let usage = Usage::STORAGE_BUFFER | Usage::UNIFORM_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        // SAFETY: the descriptions are valid, and the memory is of a kind and size that the buffer asks for.
        unsafe {
            let buffer = context.create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None);
            let mut made = Self {
                context: context.clone(),
                buffer: buffer.check("make a buffer")?,
                memory: vk::DeviceMemory::null(),
                bytes,
            };
            let needs = context.get_buffer_memory_requirements(made.buffer);
            let kind = kinds.iter().find_map(|&flags| memory_type(context, flags, needs.memory_type_bits));
            let kind = kind.ok_or_else(|| Error::failed("the device has no memory for a buffer"))?;
            let description =
                vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind as u32);
            made.memory = context.allocate_memory(&description, None).check("allocate")?;
            context.bind_buffer_memory(made.buffer, made.memory, 0).check("bind memory").map(|()| made)
        }
    }
}

fn memory_type(context: &Context, flags: Flags, allowed: u32) -> Option<usize> {
    let mut types = context.memory.memory_types_as_slice().iter().enumerate();
    types.position(|(index, kind)| allowed >> index & 1 == 1 && kind.property_flags.contains(flags))
}

/// The heap that buffers on the device come from.
pub(crate) fn device_heap(context: &Context) -> usize {
    context.memory.memory_types[memory_type(context, Flags::DEVICE_LOCAL, u32::MAX).unwrap_or(0)].heap_index as usize
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: its owner has waited for the work that uses it.
        unsafe {
            self.context.destroy_buffer(self.buffer, None);
            self.context.free_memory(self.memory, None);
        }
    }
}
