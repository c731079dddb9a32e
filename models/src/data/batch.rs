//! Windows, laid out for the device.

/// Token ids and what each should predict. A negative target is ignored.
#[derive(Clone, Default)]
pub(crate) struct Batch {
    pub inputs: Vec<i32>,
    pub targets: Vec<i32>,
}

impl Batch {
    pub fn of<'a>(windows: impl IntoIterator<Item = &'a [u32]>) -> Self {
        let mut batch = Self::default();
        for window in windows {
            batch.inputs.extend(window[..window.len() - 1].iter().map(|&id| id as i32));
            batch.targets.extend(window[1..].iter().map(|&id| id as i32));
        }
        batch
    }

    /// The inputs and then the targets, for one upload.
    pub fn joined(&self) -> Vec<i32> {
        [&self.inputs[..], &self.targets].concat()
    }

    /// The number of targets that count.
    pub fn counted(&self) -> usize {
        self.targets.iter().filter(|&&target| target >= 0).count()
    }
}
