//! The angles of rotary position embeddings.

use std::f64::consts::TAU;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RopeConfig {
    pub theta: f64,
    pub scaling: Option<Llama3Scaling>,
}

/// Slows the low frequencies by `factor`, keeps the high ones, and blends those between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Llama3Scaling {
    pub factor: f64,
    pub low_frequency_factor: f64,
    pub high_frequency_factor: f64,
    pub original_context: f64,
}

impl RopeConfig {
    /// The cosine and sine of each pair at each position, `[positions, head_dim / 2, 2]`.
    pub fn table(&self, positions: usize, head_dim: usize) -> Vec<f32> {
        let frequencies = self.frequencies(head_dim);
        // The angle is rounded to f32, as it was when published models were trained.
        let angles =
            (0..positions).flat_map(|position| frequencies.iter().map(move |f| f64::from(position as f32 * f)));
        angles.flat_map(|angle| [angle.cos() as f32, angle.sin() as f32]).collect()
    }

    /// Radians per position, for each pair of a head.
    fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        (0..head_dim / 2)
            .map(|pair| self.theta.powf(-2.0 * pair as f64 / head_dim as f64))
            .map(|frequency| self.scaling.map_or(frequency, |scaling| scaling.apply(frequency)) as f32)
            .collect()
    }
}

impl Llama3Scaling {
    fn apply(self, frequency: f64) -> f64 {
        let turns = self.original_context * frequency / TAU;
        let kept = (turns - self.low_frequency_factor) / (self.high_frequency_factor - self.low_frequency_factor);
        let kept = kept.clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / self.factor)
    }
}
