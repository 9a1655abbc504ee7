//! The built-in ssh client, for hosts that are reached directly, with a key or an agent.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::poll::{PollFd, PollFlags, poll};
use socket2::SockRef;
use ssh2::{BlockDirections, Channel, MethodType, Session};

use super::settings::SshSettings;
use super::{CONNECT_SECONDS, known_hosts};
use crate::head::connection::{AgentConnection, last_lines};

const TIMEOUT: Duration = Duration::from_secs(CONNECT_SECONDS);

pub enum SshError {
    /// OpenSSH may do better.
    BeyondUs(String),
    /// No other client should try: it would fail too, or the host is not the one it claims to be.
    Final(anyhow::Error),
}

impl From<ssh2::Error> for SshError {
    fn from(error: ssh2::Error) -> SshError {
        SshError::BeyondUs(error.message().into())
    }
}

/// The head writes all the time, so a dead host is noticed after `silence_limit`.
pub fn connect(settings: &SshSettings, command: &str, silence_limit: Duration) -> Result<AgentConnection, SshError> {
    if let Some(setting) = settings.beyond_us {
        return Err(SshError::BeyondUs(format!("its configuration has {setting}")));
    }
    let mut session = Session::new()?;
    let known = known_hosts::look_up(&session, &settings.known_hosts, &settings.known_as);
    if known.trusted.is_empty() {
        return Err(SshError::BeyondUs(format!("known_hosts has no plain key for {}", settings.known_as)));
    }
    // Left to itself, libssh2 may agree on a certificate or on another type, and a known host would look changed.
    let kinds =
        known.trusted.iter().map(|(kind, _)| if kind == "ssh-rsa" { "rsa-sha2-512,rsa-sha2-256" } else { kind });
    session.method_pref(MethodType::HostKey, &kinds.collect::<Vec<_>>().join(","))?;
    let socket = open_socket(settings, silence_limit).map_err(SshError::Final)?;
    session.set_tcp_stream(socket.try_clone().map_err(|error| SshError::Final(error.into()))?);
    session.set_timeout(TIMEOUT.as_millis() as u32);
    session.handshake()?;

    let key = session.host_key().map(|(key, _)| key.to_vec()).unwrap_or_default();
    if known.revoked.contains(&key) {
        return Err(SshError::Final(anyhow!("its host key is revoked in known_hosts")));
    } else if known.trusted.iter().all(|(_, trusted)| *trusted != key) {
        let complaint = "its host key is not the one in known_hosts";
        return Err(if known.has_authority || settings.tolerates_changed_keys {
            SshError::BeyondUs(complaint.into())
        } else {
            SshError::Final(anyhow!(complaint))
        });
    }
    if !log_in(&session, settings) {
        return Err(SshError::BeyondUs(format!("no key of the agent's or in a file lets {} in", settings.user)));
    }
    let mut channel = session.channel_session()?;
    channel.exec(command)?;
    bridge(session, channel, socket).map_err(|error| SshError::Final(error.into()))
}

fn open_socket(settings: &SshSettings, silence_limit: Duration) -> Result<TcpStream> {
    let addresses = (settings.address.as_str(), settings.port).to_socket_addrs();
    let mut outcome = Err(anyhow!("it has no address"));
    for address in addresses.ok().with_context(|| format!("{} is not a known name", settings.address))? {
        let attempt = || TcpStream::connect_timeout(&address, TIMEOUT);
        outcome = outcome
            .or_else(|_| attempt().map_err(|error| anyhow!("{address} {}", rsrun_server::probe::describe(&error))));
    }
    let socket = outcome?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_user_timeout(Some(silence_limit))?;
    rsrun_sys::sockets::retransmit_every_second(&socket);
    Ok(socket)
}

fn log_in(session: &Session, settings: &SshSettings) -> bool {
    let through_agent = || -> Result<bool, ssh2::Error> {
        let mut agent = session.agent()?;
        agent.connect().and_then(|()| agent.list_identities())?;
        Ok(agent.identities()?.iter().any(|identity| agent.userauth(&settings.user, identity).is_ok()))
    };
    let mut files = settings.identities.iter().filter(|file| file.exists());
    settings.may_use_agent && through_agent().unwrap_or(false)
        || files.any(|file| session.userauth_pubkey_file(&settings.user, None, file, None).is_ok())
}

/// A blocking read would lock the session, so one thread moves the bytes of all three streams without blocking.
fn bridge(session: Session, channel: Channel, socket: TcpStream) -> io::Result<AgentConnection> {
    let (near, far) = UnixStream::pair()?;
    far.set_nonblocking(true)?;
    session.set_blocking(false);
    let mover = std::thread::spawn(move || {
        let mut complaints = Vec::new();
        let outcome = move_bytes(&session, channel, &socket, &far, &mut complaints);
        // Without a word of farewell, which could block.
        let _ = socket.shutdown(Shutdown::Both);
        let said = Some(last_lines(&complaints[..], Some)).filter(|said| !said.is_empty());
        said.or(outcome.err().map(|error| error.to_string())).unwrap_or("the remote command has ended".into())
    });
    let finish = Box::new(move || mover.join().unwrap_or_default());
    Ok(AgentConnection { input: Box::new(near.try_clone()?), output: Box::new(BufReader::new(near)), finish })
}

/// Bytes on their way in one direction.
#[derive(Default)]
struct PendingBytes {
    pending: Vec<u8>,
    ended: bool,
}

impl PendingBytes {
    /// Returns whether anything moved.
    fn advance(&mut self, mut from: impl Read, mut to: impl Write) -> io::Result<bool> {
        let unless_blocked = |outcome: io::Result<usize>| match outcome {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            outcome => outcome.map(Some),
        };
        if self.pending.is_empty() && !self.ended {
            let mut part = [0; 16 << 10];
            let Some(length) = unless_blocked(from.read(&mut part))? else { return Ok(false) };
            self.pending.extend_from_slice(&part[..length]);
            self.ended = length == 0;
        }
        let written = if self.pending.is_empty() { 0 } else { unless_blocked(to.write(&self.pending))?.unwrap_or(0) };
        self.pending.drain(..written);
        Ok(written > 0)
    }
}

fn move_bytes(
    session: &Session,
    channel: Channel,
    socket: &TcpStream,
    local: &UnixStream,
    complaints: &mut Vec<u8>,
) -> io::Result<()> {
    let mut outbound = PendingBytes::default();
    let mut inbound = PendingBytes::default();
    let mut errors = PendingBytes::default();
    let mut quiet_turns = 0;
    loop {
        let mut moved = outbound.advance(local, channel.stream(0))?;
        // libssh2 must finish a packet that it has begun before it is asked for anything else.
        let is_sending = matches!(session.block_directions(), BlockDirections::Outbound | BlockDirections::Both)
            && !outbound.pending.is_empty();
        if !is_sending {
            moved |= inbound.advance(channel.stream(0), local)? | errors.advance(channel.stderr(), &mut *complaints)?;
            complaints.drain(..complaints.len().saturating_sub(16 << 10));
        }
        if (inbound.ended || channel.eof()) && inbound.pending.is_empty() && !moved && quiet_turns > 0 {
            return Ok(());
        }
        // Any call may take packets off the socket for the others, so sleep only after a second turn with nothing.
        quiet_turns = if moved { 0 } else { quiet_turns + 1 };
        if quiet_turns >= 2 {
            let wanted = |condition: bool, flags| if condition { flags } else { PollFlags::empty() };
            let remote = if is_sending { PollFlags::POLLOUT } else { PollFlags::POLLIN };
            let own = wanted(outbound.pending.is_empty() && !outbound.ended, PollFlags::POLLIN)
                | wanted(!inbound.pending.is_empty(), PollFlags::POLLOUT);
            let _ = poll(&mut [PollFd::new(socket.as_fd(), remote), PollFd::new(local.as_fd(), own)], 200u16);
        }
    }
}
