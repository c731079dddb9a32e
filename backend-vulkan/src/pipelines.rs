//! Shaders as the driver has compiled them, once each. All have one layout.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError};

use ash::vk;
use fp8_sdk::Result;

use crate::context::{Check, Context};
use crate::launch::{MAX_VIEWS, Shader};

pub(crate) struct Pipelines {
    context: Arc<Context>,
    bindings: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    by_name: Mutex<HashMap<&'static CStr, vk::Pipeline>>,
}

/// The arguments come first, and then the views.
pub(crate) fn binding_type(binding: u32) -> vk::DescriptorType {
    if binding == 0 { vk::DescriptorType::UNIFORM_BUFFER } else { vk::DescriptorType::STORAGE_BUFFER }
}

impl Pipelines {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let one =
            vk::DescriptorSetLayoutBinding::default().descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE);
        let all: Vec<_> =
            (0..=MAX_VIEWS).map(|index| one.binding(index).descriptor_type(binding_type(index))).collect();
        let pushed =
            vk::DescriptorSetLayoutCreateInfo::default().flags(vk::DescriptorSetLayoutCreateFlags::PUSH_DESCRIPTOR_KHR);
        // SAFETY: the descriptions are valid, and within the limits that the context has checked.
        unsafe {
            let bindings =
                context.create_descriptor_set_layout(&pushed.bindings(&all), None).check("lay out a shader")?;
            let mut made = Self {
                context: context.clone(),
                bindings,
                layout: vk::PipelineLayout::null(),
                by_name: Mutex::default(),
            };
            let layout =
                context.create_pipeline_layout(&vk::PipelineLayoutCreateInfo::default().set_layouts(&[bindings]), None);
            made.layout = layout.check("lay out a shader")?;
            Ok(made)
        }
    }

    pub fn of(&self, shader: &'static Shader) -> Result<vk::Pipeline> {
        let (context, mut known) = (&self.context, self.by_name.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(&pipeline) = known.get(shader.name) {
            return Ok(pipeline);
        }
        // SAFETY: the code is valid SPIR-V for this layout, and a pipeline does not need its module once it is made.
        let made = unsafe {
            let module = context.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(shader.code), None);
            let module = module.check("load a shader")?;
            let stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
            let description = vk::ComputePipelineCreateInfo::default().stage(stage.module(module).name(shader.name));
            let made =
                context.create_compute_pipelines(vk::PipelineCache::null(), &[description.layout(self.layout)], None);
            context.destroy_shader_module(module, None);
            made.map_err(|(_, cause)| cause).check(&format!("compile {:?}", shader.name))?[0]
        };
        Ok(*known.entry(shader.name).or_insert(made))
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        let known = self.by_name.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the queue has finished, and each is destroyed once.
        unsafe {
            known.values().for_each(|&pipeline| self.context.destroy_pipeline(pipeline, None));
            self.context.destroy_pipeline_layout(self.layout, None);
            self.context.destroy_descriptor_set_layout(self.bindings, None);
        }
    }
}
