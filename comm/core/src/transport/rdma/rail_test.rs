//! For `rsrun doctor`: a transfer from one port to another node.

use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use rsrun_sys::fork::PrivateFd;

use super::affinity::Preference;
use super::endpoint::SLOT_BYTES;
use super::handshake::{self, Answering};
use super::verbs::VerbsNetwork;
use crate::transport::socket;
use crate::wait::WaitLimits;
use crate::{ErrorKind, Result};

const TIMEOUT: Duration = Duration::from_secs(10);
const PATTERN: u8 = 0xa5;

/// Sends from that port for about so long, and returns the bytes per second. The peer must be in [`answer`].
pub fn measure(port: &str, peer: TcpStream, time: Duration) -> Result<f64> {
    let (socket, limits) = prepare(peer)?;
    let network = VerbsNetwork::open(&Preference::default(), |its| its.name() == port)?;
    let gone = || ErrorKind::Remote.because("the other node has hung up");
    let outcome = handshake::call(&network, &socket, &limits, "the other node")?.ok_or_else(gone)?;
    let mut endpoint = outcome.map_err(|reason| ErrorKind::Remote.because(reason))?;
    let start = Instant::now();
    let mut sent = 0;
    while start.elapsed() < time || !endpoint.is_delivered() {
        endpoint.progress()?;
        if start.elapsed() > time + TIMEOUT {
            return Err(ErrorKind::Remote.because(format!("RDMA {} stalls", endpoint.describe())));
        }
        match endpoint.free_slot().filter(|_| start.elapsed() < time) {
            Some(slot) => {
                // Filling all of it would measure the CPU.
                slot[SLOT_BYTES - 1] = PATTERN;
                endpoint.post(SLOT_BYTES);
                sent += SLOT_BYTES;
            }
            None => std::thread::yield_now(),
        }
    }
    let rate = sent as f64 / start.elapsed().as_secs_f64();
    socket::receive(&socket, &mut [0]).map_err(|_| ErrorKind::Remote.because("wrong data has arrived"))?;
    Ok(rate)
}

/// Receives until the peer hangs up.
pub fn answer(peer: TcpStream) -> Result<()> {
    let (socket, limits) = prepare(peer)?;
    let network = VerbsNetwork::open(&Preference::default(), |_| true)?;
    let mut answering = Answering::new(socket);
    while !answering.advance(&network).map_err(std::io::Error::from)? {
        limits.wait(&mut [PollFd::new(answering.socket.as_fd(), PollFlags::POLLIN)], String::new)?;
    }
    let Some(mut endpoint) = answering.endpoint else { return Ok(()) };
    while socket::receive(&answering.socket, &mut [0]).is_ok() {
        endpoint.progress()?;
        while let Some(slot) = endpoint.filled_slot() {
            if slot.last() != Some(&PATTERN) {
                return Ok(());
            }
            endpoint.release();
        }
        std::thread::yield_now();
    }
    Ok(())
}

fn prepare(peer: TcpStream) -> Result<(PrivateFd, WaitLimits)> {
    peer.set_nonblocking(true)?;
    Ok((PrivateFd::new(peer), WaitLimits { timeout: Some(TIMEOUT), ..WaitLimits::default() }))
}
