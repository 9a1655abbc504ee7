//! Reads the user's stdin for the ranks on other nodes.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;

use crate::os::tree::Process;

const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// Blocks until there is input. It is empty at the end.
pub fn next_part() -> Vec<u8> {
    let mut stdin = io::stdin();
    loop {
        let _ = poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        // Outside the terminal's session, nothing else would keep us from taking what is typed for the shell.
        if stdin.is_terminal() && guard_is_in_background() {
            std::thread::sleep(BACKGROUND_PAUSE);
            continue;
        }
        let mut part = vec![0; 32 << 10];
        match stdin.read(&mut part) {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            outcome => {
                part.truncate(outcome.unwrap_or(0));
                return part;
            }
        }
    }
}

fn guard_is_in_background() -> bool {
    Process::inspect(Pid::parent())
        .is_some_and(|guard| guard.foreground_group.is_some_and(|group| group != guard.group))
}
