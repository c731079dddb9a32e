//! A model's parameters: a [`ParamSpec`] says what each is, the [`Layout`] gives it a place that does not depend on the
//! ranks, the [`Placement`] says which part of it this rank holds, and the [`ParamStore`] holds that part.

mod layout;
mod logits;
mod placement;
mod slice;
mod spec;
mod store;
mod tuning;

pub use layout::{Layout, Parameter, Part};
pub use logits::AttentionHeads;
pub(crate) use logits::LogitFactor;
pub use placement::{Placement, Segment};
pub use slice::Holding;
pub use spec::{Axis, Init, OptimizerGroup, ParamSpec, Role, Site, Slicing};
pub use store::{BaseFormat, ParamStore, StateOnHost};
pub(crate) use store::{Gradients, LENDER_DISTANCE};
pub use tuning::{Lora, RankAndAlpha, Tuning};
