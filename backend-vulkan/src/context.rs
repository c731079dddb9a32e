//! The loader, the GPUs that it knows, and an open one.

use std::ffi::CStr;
use std::ops::Deref;
use std::sync::LazyLock;

use ash::prelude::VkResult;
use ash::{Entry, Instance, ext, khr, vk};
use fp8_core::abi::Status;
use fp8_sdk::{Error, Result};

use crate::launch::{MAX_VIEWS, THREADS};

/// The two tiles of `tiles.wgsl`.
const SHARED_BYTES: u32 = 32 << 10;

/// Drivers keep threads, so it lasts as long as the process.
static LOADER: LazyLock<Result<(Entry, Instance)>> = LazyLock::new(|| {
    let application = vk::ApplicationInfo::default().application_name(c"fp8").api_version(vk::API_VERSION_1_1);
    // SAFETY: this is the system's loader, and the description outlives the call.
    unsafe {
        let missing =
            |what: &str| Error::unavailable(format!("{what} was not found; install your GPU's Vulkan driver"));
        let entry = Entry::load().map_err(|_| missing("the Vulkan loader"))?;
        match entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None) {
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => Err(missing("a driver for Vulkan 1.1")),
            instance => Ok((entry, instance.check("start")?)),
        }
    }
});

pub(crate) trait Check<T> {
    fn check(self, what: &str) -> Result<T>;
}

impl<T> Check<T> for VkResult<T> {
    fn check(self, what: &str) -> Result<T> {
        self.map_err(|cause| {
            let full = matches!(cause, vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY);
            Error::new(
                if full { Status::OUT_OF_MEMORY } else { Status::FAILED },
                format!("Vulkan cannot {what}: {cause}"),
            )
        })
    }
}

fn instance() -> Result<&'static Instance> {
    LOADER.as_ref().map(|(_, instance)| instance).map_err(Error::clone)
}

/// Cards first, then GPUs that share the processor's memory, and software last.
pub(crate) fn gpus() -> Result<Vec<vk::PhysicalDevice>> {
    use vk::PhysicalDeviceType as Kind;
    let (instance, order) =
        (instance()?, [Kind::CPU, Kind::OTHER, Kind::VIRTUAL_GPU, Kind::INTEGRATED_GPU, Kind::DISCRETE_GPU]);
    // SAFETY: the instance is live, and the handles are its own.
    unsafe {
        let mut all = instance.enumerate_physical_devices().check("list its devices")?;
        let rank =
            |gpu| order.iter().position(|&kind| kind == instance.get_physical_device_properties(gpu).device_type);
        all.sort_by_key(|&gpu| std::cmp::Reverse(rank(gpu)));
        Ok(all)
    }
}

pub(crate) struct Context {
    device: ash::Device,
    pub descriptors: khr::push_descriptor::Device,
    pub properties: vk::PhysicalDeviceProperties,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub max_allocation: u64,
    /// The family of its one queue.
    pub family: u32,
    /// The bits of a timestamp that count.
    pub clock_bits: u32,
    gpu: vk::PhysicalDevice,
    has_budget: bool,
}

impl Context {
    pub fn new(gpu: vk::PhysicalDevice) -> Result<Self> {
        let instance = instance()?;
        // SAFETY: the handle is the instance's, and each description outlives its call.
        unsafe {
            let properties = instance.get_physical_device_properties(gpu);
            let name = properties.device_name_as_c_str().unwrap_or_default().to_string_lossy();
            let lacks = |what: &str| Error::unsupported(format!("{name} lacks {what}; a newer driver may have it"));
            if properties.api_version < vk::API_VERSION_1_1 {
                return Err(lacks("Vulkan 1.1"));
            }
            let (mut halves, mut sizes) = (
                vk::PhysicalDevice16BitStorageFeatures::default(),
                vk::PhysicalDeviceMaintenance3Properties::default(),
            );
            let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut halves);
            instance.get_physical_device_features2(gpu, &mut features);
            let has_shorts = features.features.shader_int16 != 0;
            instance.get_physical_device_properties2(
                gpu,
                &mut vk::PhysicalDeviceProperties2::default().push_next(&mut sizes),
            );
            let offered = instance.enumerate_device_extension_properties(gpu).check("list its extensions")?;
            let has = |name: &CStr| offered.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));
            let (limits, stores) = (
                properties.limits,
                [halves.storage_buffer16_bit_access, halves.uniform_and_storage_buffer16_bit_access],
            );
            let needs = [
                (has(khr::push_descriptor::NAME), "VK_KHR_push_descriptor"),
                (has_shorts && stores == [vk::TRUE; 2], "16-bit integers in shaders and buffers"),
                (limits.max_compute_shared_memory_size >= SHARED_BYTES, "32 KiB of shared memory"),
                (
                    limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0])
                        >= THREADS as u32,
                    "workgroups of 256",
                ),
                (limits.max_per_stage_descriptor_storage_buffers >= MAX_VIEWS, "enough buffers for a shader"),
            ];
            if let Some((_, what)) = needs.iter().find(|(met, _)| !met) {
                return Err(lacks(what));
            }
            let families = (0..).zip(instance.get_physical_device_queue_family_properties(gpu));
            let mut computing = families.filter(|(_, queues)| queues.queue_flags.contains(vk::QueueFlags::COMPUTE));
            let (family, queues) = computing.next().ok_or_else(|| lacks("a queue that computes"))?;

            let queue = [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])];
            let wanted = [khr::push_descriptor::NAME, ext::memory_budget::NAME];
            let extensions: Vec<_> = wanted.into_iter().filter(|name| has(name)).map(CStr::as_ptr).collect();
            let features = vk::PhysicalDeviceFeatures::default().shader_int16(true);
            let description = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queue)
                .enabled_extension_names(&extensions)
                .enabled_features(&features)
                .push_next(&mut halves);
            let device = instance.create_device(gpu, &description, None).check("open the device")?;
            Ok(Self {
                descriptors: khr::push_descriptor::Device::new(instance, &device),
                memory: instance.get_physical_device_memory_properties(gpu),
                max_allocation: sizes.max_memory_allocation_size,
                clock_bits: queues.timestamp_valid_bits,
                has_budget: has(ext::memory_budget::NAME),
                device,
                properties,
                family,
                gpu,
            })
        }
    }

    /// The bytes that this process may still take of a heap, if the driver tells.
    pub fn room(&self, heap: usize) -> Option<u64> {
        let (instance, mut budget) =
            (instance().ok().filter(|_| self.has_budget)?, vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default());
        let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device has the extension.
        unsafe { instance.get_physical_device_memory_properties2(self.gpu, &mut memory) };
        Some(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
    }
}

impl Deref for Context {
    type Target = ash::Device;

    fn deref(&self) -> &ash::Device {
        &self.device
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: whatever was made on the device holds this context, and so is gone.
        unsafe { self.device.destroy_device(None) };
    }
}
