//! Delayed scaling.

/// The amaxes of one operand in the last `STEPS` steps in which it was used.
///
/// It ages only by [`record`](Self::record), so a step that skips the layer leaves it as it was.
#[derive(Clone, Debug)]
pub struct AmaxHistory<const STEPS: usize = 1024> {
    ring: [f32; STEPS],
    len: usize,
    next: usize,
}

impl<const STEPS: usize> AmaxHistory<STEPS> {
    /// An empty history.
    pub const fn new() -> Self {
        const { assert!(STEPS > 0, "a history holds at least one step") };
        Self { ring: [0.0; STEPS], len: 0, next: 0 }
    }

    /// Adds a step's amax, and forgets the oldest if the history is full. A non-finite amax is not recorded.
    pub fn record(&mut self, amax: f32) {
        if amax.is_finite() {
            self.ring[self.next] = amax.abs();
            self.next = (self.next + 1) % STEPS;
            self.len = STEPS.min(self.len + 1);
        }
    }

    /// The amax to scale the next step by. A history that is empty or all zeros has none: use the current amax then.
    pub fn amax(&self) -> Option<f32> {
        Some(crate::amax(&self.ring)).filter(|&amax| amax > 0.0)
    }

    /// The recorded amaxes, oldest first. Collecting them gives the same history again.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = f32> + '_ {
        (0..self.len).map(|age| self.ring[(self.next + STEPS - self.len + age) % STEPS])
    }
}

impl<const STEPS: usize> Default for AmaxHistory<STEPS> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const STEPS: usize> FromIterator<f32> for AmaxHistory<STEPS> {
    fn from_iter<I: IntoIterator<Item = f32>>(amaxes: I) -> Self {
        let mut history = Self::new();
        amaxes.into_iter().for_each(|amax| history.record(amax));
        history
    }
}
