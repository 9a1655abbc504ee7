//! Kubernetes.

use std::fs::File;
use std::io::Write;

use crate::os::vars::Vars;

/// The kubelet makes this file, and shows what is in it as the reason for the container's end.
const TERMINATION_LOG: &str = "/dev/termination-log";
/// It would keep the end of a longer message, and a verdict's cause is at the start.
const MAX_MESSAGE_BYTES: usize = 4096;

pub fn is_in_pod(vars: &Vars) -> bool {
    vars.has("KUBERNETES_SERVICE_HOST")
}

/// The message is on stderr too, so a pod without that file loses nothing.
pub fn leave_termination_message(message: &str, vars: &Vars) {
    if is_in_pod(vars)
        && let Ok(mut log) = File::options().write(true).truncate(true).open(TERMINATION_LOG)
    {
        let _ = log.write_all(&message.as_bytes()[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]);
    }
}
