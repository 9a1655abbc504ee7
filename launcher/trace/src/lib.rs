//! Traces as files, and what they say about a job.

pub mod files;
