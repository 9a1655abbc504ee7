//! Turns a new socket between two ranks into a link over RDMA, or leaves it one over TCP.
//!
//! The caller sends its offer as a line, and gets a line in answer. It then tries the way, and sends one byte that says
//! which of the two the link is. The other end never waits, so that one thread can serve all callers.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use rsrun_sys::fork::PrivateFd;
use serde::Serialize;
use serde_json::Value;

use super::endpoint::{Endpoint, RdmaProvider};
use super::slot_stream::SlotStream;
use crate::transport::stream::StreamLink;
use crate::transport::{Link, socket};
use crate::wait::{WaitLimits, poll_until};
use crate::{ErrorKind, Result, abridged};

/// Longer than the wait after which a lost packet is sent again, under NCCL's default.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);
const OVER_RDMA: u8 = b'R';
const OVER_TCP: u8 = b'T';

/// The end that has been tried and works, or why there is none.
pub type HandshakeOutcome = std::result::Result<Box<dyn Endpoint>, String>;

/// `None` if the peer has gone.
pub fn call(
    network: &dyn RdmaProvider,
    socket: &PrivateFd,
    limits: &WaitLimits,
    whom: &str,
) -> Result<Option<HandshakeOutcome>> {
    let (endpoint, offer) = match network.offer() {
        Ok((endpoint, offer)) => (Ok(endpoint), Some(offer)),
        Err(error) => (Err(error.message), None),
    };
    let mut line = HandshakeLine::default();
    let mut has_answer = write_line(socket, &offer).and_then(|()| line.read(socket));
    while has_answer == Ok(false) {
        limits.wait(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], || format!("{whom} to set up RDMA"))?;
        has_answer = line.read(socket);
    }
    if has_answer.is_err() {
        return Ok(None);
    }
    let answer: std::result::Result<Value, String> = serde_json::from_slice(&line.0)?;
    let outcome = endpoint.and_then(|endpoint| {
        let answer = answer.map_err(|reason| format!("on {whom}, {reason}"))?;
        try_out(endpoint, answer, limits).map_err(|error| error.message)
    });
    limits.check_not_aborted()?;
    let verdict = if outcome.is_ok() { OVER_RDMA } else { OVER_TCP };
    Ok(socket::send(socket, [&[verdict], &[]]).is_ok().then_some(outcome))
}

fn try_out(mut endpoint: Box<dyn Endpoint>, answer: Value, limits: &WaitLimits) -> Result<Box<dyn Endpoint>> {
    endpoint.connect(answer)?;
    let mut health = Ok(());
    poll_until(TIME_TO_ANSWER, || {
        health = endpoint.progress().and(limits.check_not_aborted());
        health.is_err() || endpoint.is_ready()
    });
    health?;
    if !endpoint.is_ready() {
        return Err(ErrorKind::Remote.because(format!("RDMA {} gets no answer", endpoint.describe())));
    }
    Ok(endpoint)
}

pub fn into_link(socket: PrivateFd, endpoint: Option<Box<dyn Endpoint>>) -> Result<Box<dyn Link>> {
    Ok(match endpoint {
        Some(endpoint) => StreamLink::over(SlotStream::new(socket, endpoint)?),
        None => StreamLink::over(socket),
    })
}

/// The end that has been called.
pub struct Answering {
    pub socket: PrivateFd,
    /// `None` once it has been answered.
    offer: Option<HandshakeLine>,
    pub endpoint: Option<Box<dyn Endpoint>>,
}

impl Answering {
    pub fn new(socket: PrivateFd) -> Answering {
        Answering { socket, offer: Some(HandshakeLine::default()), endpoint: None }
    }

    /// Returns whether the handshake is over. The link is then one over RDMA if there is an endpoint.
    pub fn advance(&mut self, network: &dyn RdmaProvider) -> nix::Result<bool> {
        if let Some(line) = &mut self.offer {
            if !line.read(&self.socket)? {
                return Ok(false);
            }
            let offer: Option<Value> = serde_json::from_slice(&line.0).map_err(|_| Errno::EPROTO)?;
            let answer = offer.map_or(Ok(Value::Null), |offer| {
                let (endpoint, answer) = network.answer(offer).map_err(|error| abridged(&error.message))?;
                self.endpoint = Some(endpoint);
                Ok::<_, String>(answer)
            });
            self.offer = None;
            write_line(&self.socket, &answer)?;
        }
        let mut verdict = [0];
        let is_over = socket::receive(&self.socket, &mut verdict)? == 1;
        self.endpoint.take_if(|_| verdict == [OVER_TCP]);
        Ok(is_over)
    }
}

/// Nothing follows a line until it has been answered.
#[derive(Default)]
struct HandshakeLine(Vec<u8>);

impl HandshakeLine {
    /// Returns whether it is whole.
    fn read(&mut self, socket: &PrivateFd) -> nix::Result<bool> {
        let mut part = [0; 4096];
        let bytes = socket::receive(socket, &mut part)?;
        self.0.extend(&part[..bytes]);
        Ok(self.0.ends_with(b"\n"))
    }
}

/// A new socket has room for all of it.
fn write_line(socket: &PrivateFd, value: &impl Serialize) -> nix::Result<()> {
    socket::send(socket, [&serde_json::to_vec(value).map_err(|_| Errno::EPROTO)?, b"\n"]).map(drop)
}
