//! The device's one queue, as a stream: commands run in order, and are handed over in batches as they are recorded.

use std::ptr;
use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use fp8_sdk::{Error, Result};

use crate::context::{Check, Context};
use crate::launch::{ARGUMENT_BYTES, Launch};
use crate::memory::Allocation;
use crate::pipelines::binding_type;

/// Only when so many are unfinished does the host wait for the first.
const BATCHES: usize = 16;
/// Few enough that the device starts early, and that a desktop's watchdog lets a batch finish.
const BATCH_COMMANDS: usize = 32;
/// Each batch's share of the memory through which copies go.
const STAGING_BYTES: usize = 2 << 20;
/// What every device allows along an axis of a grid.
const GRID_WIDTH: u32 = 65_535;
const TIMESTAMPS: u32 = 1 << 16;

pub(crate) struct Queue {
    context: Arc<Context>,
    queue: vk::Queue,
    pool: vk::CommandPool,
    batches: Vec<(vk::CommandBuffer, vk::Fence)>,
    /// The batch that is being recorded, its commands so far, and the bytes that it has staged.
    current: usize,
    commands: usize,
    staged: usize,
    staging: (Allocation, *mut u8),
    /// Room for those of two launches: the next one's are written while a launch runs.
    arguments: Allocation,
    launches: u64,
    timestamps: vk::QueryPool,
    free_timestamps: Vec<u32>,
}

// SAFETY: the address is of memory that it owns.
unsafe impl Send for Queue {}

impl Queue {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let pool = vk::CommandPoolCreateInfo::default().flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER);
        let timestamps =
            vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(TIMESTAMPS);
        // SAFETY: the descriptions are valid. What is still null if a call fails may be destroyed all the same.
        unsafe {
            let mut made = Self {
                context: context.clone(),
                queue: context.get_device_queue(context.family, 0),
                pool: vk::CommandPool::null(),
                batches: Vec::new(),
                current: 0,
                commands: 0,
                staged: 0,
                staging: Allocation::on_host(context, (BATCHES * STAGING_BYTES) as u64)?,
                arguments: Allocation::on_device(context, 2 * ARGUMENT_BYTES)?,
                launches: 0,
                timestamps: vk::QueryPool::null(),
                free_timestamps: (0..TIMESTAMPS).rev().collect(),
            };
            made.timestamps = context.create_query_pool(&timestamps, None).check("make timers")?;
            made.pool =
                context.create_command_pool(&pool.queue_family_index(context.family), None).check("make a queue")?;
            let buffers =
                vk::CommandBufferAllocateInfo::default().command_pool(made.pool).command_buffer_count(BATCHES as u32);
            for commands in context.allocate_command_buffers(&buffers).check("make a queue")? {
                let done =
                    context.create_fence(&vk::FenceCreateInfo::default().flags(vk::FenceCreateFlags::SIGNALED), None);
                made.batches.push((commands, done.check("make a queue")?));
            }
            Ok(made)
        }
    }

    /// Where the next command goes, in a batch that can stage so many `bytes` more.
    fn record(&mut self, bytes: usize) -> Result<vk::CommandBuffer> {
        if self.commands == BATCH_COMMANDS || self.staged + bytes > STAGING_BYTES {
            self.submit()?;
        }
        let (commands, done) = self.batches[self.current];
        if self.commands == 0 {
            let once = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
            // SAFETY: once its fence is set, the device is done with the batch.
            unsafe {
                self.context.wait_for_fences(&[done], true, u64::MAX).check("finish its work")?;
                self.context.begin_command_buffer(commands, &once).check("record commands")?;
            }
        }
        self.commands += 1;
        Ok(commands)
    }

    /// Has what follows see all that was written before.
    fn barrier(&self, commands: vk::CommandBuffer) {
        let (stages, writes) = (Stage::COMPUTE_SHADER | Stage::TRANSFER, Access::SHADER_WRITE | Access::TRANSFER_WRITE);
        let reads = Access::SHADER_READ | Access::UNIFORM_READ | Access::TRANSFER_READ;
        self.order(commands, [stages; 2], [writes, reads | writes]);
    }

    fn order(&self, commands: vk::CommandBuffer, [first, then]: [Stage; 2], [written, used]: [Access; 2]) {
        let memory = [vk::MemoryBarrier::default().src_access_mask(written).dst_access_mask(used)];
        // SAFETY: the batch is being recorded.
        unsafe { self.context.cmd_pipeline_barrier(commands, first, then, Default::default(), &memory, &[], &[]) };
    }

    fn submit(&mut self) -> Result<()> {
        let (commands, done) = self.batches[self.current];
        if self.commands == 0 {
            return Ok(());
        }
        (self.current, self.commands, self.staged) = ((self.current + 1) % BATCHES, 0, 0);
        // SAFETY: the batch is being recorded, and its fence is not in use.
        unsafe {
            self.context.end_command_buffer(commands).check("record commands")?;
            self.context.reset_fences(&[done]).check("submit work")?;
            self.context
                .queue_submit(self.queue, &[vk::SubmitInfo::default().command_buffers(&[commands])], done)
                .check("submit work")
        }
    }

    pub fn wait(&mut self) -> Result<()> {
        self.submit()?;
        // SAFETY: nothing else uses the queue.
        unsafe { self.context.queue_wait_idle(self.queue) }.check("finish its work")
    }

    /// Takes `bytes` of staging memory for a copy. Returns where to record that, and their offset.
    fn stage(&mut self, bytes: usize) -> Result<(vk::CommandBuffer, usize)> {
        let commands = self.record(bytes)?;
        self.barrier(commands);
        self.staged += bytes;
        Ok((commands, self.current * STAGING_BYTES + self.staged - bytes))
    }

    /// # Safety
    /// The buffer is live, and has room for the bytes at `offset`.
    pub unsafe fn upload(&mut self, to: vk::Buffer, offset: u64, from: &[u8]) -> Result<()> {
        for (dst_offset, part) in (offset..).step_by(STAGING_BYTES).zip(from.chunks(STAGING_BYTES)) {
            let (commands, staged) = self.stage(part.len())?;
            let copy = vk::BufferCopy { src_offset: staged as u64, dst_offset, size: part.len() as u64 };
            // SAFETY: the caller's promise, and the staged bytes are this batch's.
            unsafe {
                ptr::copy_nonoverlapping(part.as_ptr(), self.staging.1.add(staged), part.len());
                self.context.cmd_copy_buffer(commands, self.staging.0.buffer, to, &[copy]);
            }
        }
        Ok(())
    }

    /// # Safety
    /// The buffer is live, and has the bytes at `offset`.
    pub unsafe fn download(&mut self, from: vk::Buffer, offset: u64, to: &mut [u8]) -> Result<()> {
        for (src_offset, part) in (offset..).step_by(STAGING_BYTES).zip(to.chunks_mut(STAGING_BYTES)) {
            let (commands, staged) = self.stage(part.len())?;
            let copy = vk::BufferCopy { src_offset, dst_offset: staged as u64, size: part.len() as u64 };
            // SAFETY: the caller's promise, and the copy is over before the staged bytes are read.
            unsafe {
                self.context.cmd_copy_buffer(commands, from, self.staging.0.buffer, &[copy]);
                self.order(commands, [Stage::TRANSFER, Stage::HOST], [Access::TRANSFER_WRITE, Access::HOST_READ]);
                self.wait()?;
                ptr::copy_nonoverlapping(self.staging.1.add(staged), part.as_mut_ptr(), part.len());
            }
        }
        Ok(())
    }

    /// # Safety
    /// The pipeline is that of the launch's shader, with this layout, and its views are live.
    pub unsafe fn launch(&mut self, layout: vk::PipelineLayout, pipeline: vk::Pipeline, launch: &Launch) -> Result<()> {
        let (commands, point) = (self.record(0)?, vk::PipelineBindPoint::COMPUTE);
        self.launches += 1;
        let own = vk::DescriptorBufferInfo {
            buffer: self.arguments.buffer,
            offset: self.launches % 2 * ARGUMENT_BYTES,
            range: ARGUMENT_BYTES,
        };
        // A view that is absent is never touched, and must be bound all the same.
        let buffers: Vec<_> = [own].into_iter().chain(launch.ranges().map(|range| range.unwrap_or(own))).collect();
        let write = |(binding, buffer)| {
            vk::WriteDescriptorSet::default()
                .dst_binding(binding)
                .descriptor_type(binding_type(binding))
                .buffer_info(buffer)
        };
        let (writes, blocks) = ((0..).zip(buffers.chunks(1)).map(write).collect::<Vec<_>>(), launch.blocks as u32);
        let rows = blocks.div_ceil(GRID_WIDTH);
        // SAFETY: the caller's promise, and the batch is being recorded.
        unsafe {
            self.context.cmd_update_buffer(commands, own.buffer, own.offset, &launch.arguments());
            self.barrier(commands);
            self.context.cmd_bind_pipeline(commands, point, pipeline);
            self.context.descriptors.cmd_push_descriptor_set(commands, point, layout, 0, &writes);
            self.context.cmd_dispatch(commands, blocks.div_ceil(rows), rows, 1);
        }
        Ok(())
    }

    /// Notes the time at which all that is queued will be done.
    pub fn stamp(&mut self) -> Result<u32> {
        let index =
            self.free_timestamps.pop().ok_or_else(|| Error::failed(format!("all {TIMESTAMPS} events are in use")))?;
        if self.context.clock_bits > 0 {
            let commands = self.record(0)?;
            // SAFETY: the batch is being recorded, and nothing else has this query.
            unsafe {
                self.context.cmd_reset_query_pool(commands, self.timestamps, index, 1);
                self.context.cmd_write_timestamp(commands, Stage::BOTTOM_OF_PIPE, self.timestamps, index);
            }
        }
        Ok(index)
    }

    pub fn release(&mut self, stamp: u32) {
        self.free_timestamps.push(stamp);
    }

    pub fn seconds(&mut self, stamps: [u32; 2]) -> Result<f64> {
        if self.context.clock_bits == 0 {
            return Err(Error::unsupported("the Vulkan device has no clock"));
        }
        self.wait()?;
        let mut ticks = [[0u64]; 2];
        for (stamp, ticks) in stamps.into_iter().zip(&mut ticks) {
            // SAFETY: the query was written, and has finished.
            unsafe {
                self.context.get_query_pool_results(self.timestamps, stamp, ticks, vk::QueryResultFlags::TYPE_64)
            }
            .check("read a timer")?;
        }
        let elapsed = ticks[1][0].wrapping_sub(ticks[0][0]) & u64::MAX >> (64 - self.context.clock_bits);
        Ok(elapsed as f64 * f64::from(self.context.properties.limits.timestamp_period) / 1e9)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: the device is idle or lost, and each is destroyed once.
        unsafe {
            self.batches.iter().for_each(|&(_, done)| self.context.destroy_fence(done, None));
            self.context.destroy_command_pool(self.pool, None);
            self.context.destroy_query_pool(self.timestamps, None);
        }
    }
}
