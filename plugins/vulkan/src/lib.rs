//! The Vulkan backend as a loadable plugin.

fp8_sdk::export!(fp8_backend_vulkan::Vulkan);
