//! The built-in algorithms, and the choice between them.

mod all_pairs;
mod built_in;
mod cost;
mod layout;
mod trees;

pub use all_pairs::{ONE_SHARE_BYTES, schedule};
pub use built_in::candidates;
pub use cost::choose;
pub use layout::Layout;
pub use trees::{Algorithm, Plan, Shape};
