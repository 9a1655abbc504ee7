//! The files through which a role's rsrun and its parent talk. Arguments may hold secrets, so they go this way too.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::config::Options;
use crate::report::verdict::Ending;

/// Makes rsrun run one role. It is followed by the path of that role's files, without their extension.
pub const ARGUMENT: &str = "--role-of-parent";

pub struct RoleFiles(pub PathBuf);

impl RoleFiles {
    pub fn new(directory: &Path, role: &str) -> RoleFiles {
        RoleFiles(directory.join(role))
    }

    pub fn of(options: &Options) -> Option<RoleFiles> {
        Some(RoleFiles::new(&options.parent.as_ref()?.directory, &options.role))
    }

    pub fn write_arguments(&self, arguments: &[OsString]) -> Result<()> {
        Ok(fs::write(self.0.with_extension("arguments"), serde_json::to_vec(arguments)?)?)
    }

    pub fn arguments(&self) -> Result<Vec<OsString>> {
        Ok(serde_json::from_slice(&fs::read(self.0.with_extension("arguments"))?)?)
    }

    /// The signal that follows means that the role has done its part.
    pub fn dismiss(&self) {
        let _ = fs::write(self.0.with_extension("dismissed"), "");
    }

    /// Leaves the verdict for the parent to print. Returns it as the role's record should have it.
    pub fn hand_over(&self, mut ending: Ending) -> Ending {
        if self.0.with_extension("dismissed").exists() {
            ending = Ending::default();
        }
        let role = self.0.file_name().unwrap_or_default().display();
        if let Some((_, headline)) = ending.cause.as_mut().filter(|(outcome, _)| outcome != "interrupted") {
            let named = format!("role {role}: {headline}");
            ending.message = ending
                .message
                .map(|message| message.replacen(&format!("error: {headline}"), &format!("error: {named}"), 1));
            *headline = named;
        }
        let _ = fs::write(self.0.with_extension("ending"), serde_json::json!(ending).to_string());
        ending
    }

    pub fn ending(&self) -> Option<Ending> {
        serde_json::from_slice(&fs::read(self.0.with_extension("ending")).ok()?).ok()
    }
}
