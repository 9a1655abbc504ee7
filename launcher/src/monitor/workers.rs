//! The processes that torch has forked from the ranks. They are asked for their stacks only for a report.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rsrun_proto::job::Frame;

/// Workers come and go with each epoch. The ended ones are forgotten whenever a rank has this many more.
const BATCH: usize = 32;

pub struct ForkedWorker {
    pub pid: i32,
    address: SocketAddr,
    pub stack: Vec<Frame>,
    owes_answer: bool,
}

/// Those of one rank.
#[derive(Default)]
pub struct ForkedWorkers {
    pub all: Vec<ForkedWorker>,
    newcomers: usize,
}

impl ForkedWorkers {
    pub fn note(&mut self, pid: i32, address: SocketAddr, stack: Vec<Frame>) {
        let is_sender = |worker: &&mut ForkedWorker| {
            worker.pid == pid && worker.address.as_abstract_name() == address.as_abstract_name()
        };
        if let Some(worker) = self.all.iter_mut().find(is_sender) {
            worker.stack = stack;
            worker.owes_answer = false;
            return;
        }
        self.all.push(ForkedWorker { pid, address, stack, owes_answer: false });
        self.newcomers += 1;
        if self.newcomers.is_multiple_of(BATCH) {
            self.forget_the_ended();
        }
    }

    pub fn ask(&mut self, socket: &UnixDatagram) {
        self.forget_the_ended();
        // Questions that a stopped process does not read would fill the socket's buffer.
        for worker in self.all.iter_mut().filter(|worker| !worker.owes_answer) {
            worker.stack.clear();
            worker.owes_answer = socket.send_to_addr(b"?", &worker.address).is_ok();
        }
    }

    pub fn owe_answers(&self) -> bool {
        self.all.iter().any(|worker| worker.owes_answer)
    }

    fn forget_the_ended(&mut self) {
        self.all.retain(|worker| !is_closed(&worker.address));
    }
}

pub fn is_closed(address: &SocketAddr) -> bool {
    let outcome = UnixDatagram::unbound().and_then(|probe| probe.connect_addr(address));
    outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
