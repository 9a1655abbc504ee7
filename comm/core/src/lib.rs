//! The collective library. It runs inside other people's programs, so it installs no handler, starts no runtime,
//! and does nothing at exit.

pub mod agent;
pub mod algorithm_files;
mod background;
mod bootstrap;
mod call;
mod channels;
mod communicator;
mod cuda;
mod error;
pub mod forwarded;
mod group;
mod host;
mod job;
mod job_store;
pub mod log;
pub mod membership;
pub mod nccl_settings;
mod side_channel;
pub mod tracer;
mod transport;
pub mod tuning;
mod wait;

pub use background::in_background;
pub use bootstrap::{BUILD, NewMembership, UniqueId};
pub use call::{Call, Direction, Factor, Message, P2pOp, Reduction, Stream};
pub use channels::{Channels, ChannelsInfo};
pub use communicator::{Communicator, Settings};
pub use cuda::driver::{Gpu, is_driver_hidden, may_have_gpu};
pub use cuda::layout::{GpuOptions, machine_identity};
pub use cuda::nvml::health::{GpuHealth, HealthReader};
pub use cuda::order::with_foreign_messages;
pub use cuda::topology::{GpuLocations, Topology};
pub use error::{Error, ErrorKind, Result, abridged};
pub use group::Group;
pub use host::{Completion, HostExecutor};
pub use job_store::JobStore;
pub use rsrun_kernels::{DataType, E4M3, E5M2, Element, Operator, bf16, f16};
pub use rsrun_plan::Collective;
#[doc(hidden)]
pub use transport::rdma::{rail_test, verbs};
