//! The roles of a job file. Each is a job of its own, which one rsrun starts beside the others.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The hidden flag that carries a [`RoleSpec`].
pub const ROLE_FLAG: &str = "--job-file-role=";
/// Options of which no two roles can share a value.
pub const OF_ONE_ROLE: [&str; 6] = ["master-addr", "master-port", "metrics", "node-rank", "rdzv-endpoint", "role"];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RoleSpec {
    pub name: String,
    /// As `--name=value`.
    pub flags: Vec<String>,
    pub command: Vec<String>,
    pub is_service: bool,
    /// Other roles, each with a port that must answer before this one starts.
    pub awaited: Vec<(String, u16)>,
}

/// What the rsrun of one role is told by that of the whole job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Parent {
    pub pid: u32,
    /// Where the two leave files for each other.
    pub directory: PathBuf,
    /// Those of the allocation or the host list that are this role's.
    pub nodes: Vec<String>,
    /// Another role runs on one of them too.
    pub shares_nodes: bool,
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

/// As in `RSRUN_ROLE_SERVER_ADDR`.
pub fn variable(role: &str, fact: &str) -> String {
    format!("RSRUN_ROLE_{}_{fact}", role.to_uppercase().replace('-', "_"))
}
