//! A GPU as the SDK sees it. A buffer is a `VkBuffer`, and every stream is the device's one queue.

use std::collections::HashMap;
use std::ffi::CStr;
use std::iter::zip;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ash::vk::{self, Handle};
use fp8_core::abi::{Buffer, DeviceInfo, DeviceOptions, Event, Name, Op, Stream, View};
use fp8_core::{Flavor, ScaleLayout};
use fp8_sdk::{Backend, Error, Result};

use crate::context::{Context, gpus};
use crate::memory::{ALIGNMENT, Allocation, device_heap};
use crate::ops::Sequence;
use crate::pipelines::Pipelines;
use crate::queue::Queue;
use crate::turns;

/// An open Vulkan device.
pub struct Vulkan {
    /// First, so that its work is done before all else goes.
    queue: Mutex<Queue>,
    pipelines: Pipelines,
    allocations: Mutex<HashMap<Buffer, Allocation>>,
    context: Arc<Context>,
    flavor: Flavor,
}

/// The pipeline of each launch of an op.
pub struct Plan(Vec<vk::Pipeline>);

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Backend for Vulkan {
    const NAME: &'static CStr = c"vulkan";
    const PRIORITY: i64 = 50;
    const IMPLEMENTS: u32 = 3;
    type Plan = Plan;

    fn device_count() -> Result<u32> {
        Ok(gpus()?.len() as u32)
    }

    fn open(ordinal: u32, options: &DeviceOptions) -> Result<Self> {
        let flavor = if options.flavor == Flavor::FNUZ { Flavor::FNUZ } else { Flavor::OCP };
        let gpu = gpus()?.get(ordinal as usize).copied().ok_or_else(|| Error::unavailable("the device is gone"))?;
        let context = Arc::new(Context::new(gpu)?);
        let (queue, pipelines) = (Queue::new(&context)?.into(), Pipelines::new(&context)?);
        Ok(Self { queue, pipelines, allocations: Mutex::default(), context, flavor })
    }

    fn info(&self) -> Result<DeviceInfo> {
        let (properties, heap, mut info) =
            (&self.context.properties, device_heap(&self.context), DeviceInfo::default());
        let version = [vk::api_version_major, vk::api_version_minor].map(|part| part(properties.api_version));
        info.name = Name::new(&properties.device_name_as_c_str().unwrap_or_default().to_string_lossy());
        info.architecture = Name::new(&format!("Vulkan {}.{}", version[0], version[1]));
        (info.flavor, info.scale_layout) = (self.flavor, ScaleLayout::DENSE);
        info.simulated = (properties.device_type == vk::PhysicalDeviceType::CPU).into();
        info.total_memory = self.context.memory.memory_heaps[heap].size;
        let taken = lock(&self.allocations).values().map(|allocation| allocation.bytes).sum();
        info.free_memory = self.context.room(heap).unwrap_or(info.total_memory.saturating_sub(taken));
        info.max_allocation = self.context.max_allocation;
        Ok(info)
    }

    fn allocate(&self, bytes: u64) -> Result<Buffer> {
        let allocation = Allocation::on_device(&self.context, bytes)?;
        let buffer = Buffer(allocation.buffer.as_raw());
        lock(&self.allocations).insert(buffer, allocation);
        Ok(buffer)
    }

    unsafe fn free(&self, buffer: Buffer, _: u64) -> Result<()> {
        lock(&self.allocations).remove(&buffer);
        Ok(())
    }

    unsafe fn upload(&self, _: Stream, to: Buffer, offset: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { lock(&self.queue).upload(vk::Buffer::from_raw(to.0), offset, from) }
    }

    unsafe fn download(&self, _: Stream, from: Buffer, offset: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { lock(&self.queue).download(vk::Buffer::from_raw(from.0), offset, to) }
    }

    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream::default())
    }

    unsafe fn destroy_stream(&self, _: Stream) -> Result<()> {
        lock(&self.queue).wait()
    }

    unsafe fn wait(&self, _: Stream) -> Result<()> {
        lock(&self.queue).wait()
    }

    unsafe fn record_event(&self, _: Stream) -> Result<Event> {
        lock(&self.queue).stamp().map(|stamp| Event(stamp.into()))
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        lock(&self.queue).release(event.0 as u32);
        Ok(())
    }

    unsafe fn follow_event(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    unsafe fn elapsed(&self, start: Event, end: Event) -> Result<f64> {
        lock(&self.queue).seconds([start.0 as u32, end.0 as u32])
    }

    fn prepare(&self, op: &Op<View>) -> Result<(Plan, u64)> {
        let (sequence, limit) = (Sequence::of(op, None)?, self.context.properties.limits.max_storage_buffer_range);
        let widest =
            sequence.launches.iter().flat_map(|launch| launch.ranges().flatten()).map(|bound| bound.range).max();
        // A later launch of this plan may start elsewhere within the alignment.
        if let Some(bytes) = widest.filter(|bytes| bytes + ALIGNMENT > limit.into()) {
            let [needed, limit] = [bytes, limit.into()].map(|bytes| bytes.div_ceil(1 << 20));
            return Err(Error::unsupported(format!(
                "a tensor spans {needed} MiB, and a shader on this device reaches less than {limit}; use a smaller micro-batch or model"
            )));
        }
        // Mesa's drivers for real GPUs give their makers' numbers.
        if self.context.properties.vendor_id == vk::VendorId::MESA.as_raw().cast_unsigned() {
            turns::check(op)?;
        }
        let pipelines = sequence.launches.iter().map(|launch| self.pipelines.of(launch.shader));
        Ok((Plan(pipelines.collect::<Result<_>>()?), sequence.workspace_bytes))
    }

    unsafe fn launch(&self, _: Stream, plan: &Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        let (sequence, mut queue) = (Sequence::of(op, workspace)?, lock(&self.queue));
        // SAFETY: the plan was made from the same launches, and the caller promises that their views are live.
        zip(&plan.0, &sequence.launches)
            .try_for_each(|(&pipeline, launch)| unsafe { queue.launch(self.pipelines.layout, pipeline, launch) })
    }
}
