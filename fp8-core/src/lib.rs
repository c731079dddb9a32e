//! FP8 formats, scaling, recipes and the plugin ABI, without std or allocation.
