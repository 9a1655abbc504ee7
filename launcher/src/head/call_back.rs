//! Starts an agent with a scheduler's program that connects no streams, as `pbs_tmrsh` does.
//!
//! The task calls the head, and that connection becomes its stdin and stdout. Each side proves that it knows the cookie
//! which the scheduler gives to all tasks of the job, because anyone on the node can read the task's arguments.

use std::ffi::OsString;
use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rsrun_server::{is_signature, signature};
use rsrun_sys::random;
use socket2::SockRef;

use super::bootstrap;
use super::connection::AgentConnection;
use crate::os::vars::Vars;

pub const ARGUMENT: &str = "--call-head";
const TIMEOUT: Duration = Duration::from_secs(15);
const ACCEPT_INTERVAL: Duration = Duration::from_millis(10);
const MAX_WORD_BYTES: u64 = 100;

/// What the two sides sign. The token is the head's share of the randomness.
#[derive(Clone)]
struct Proofs {
    cookie: String,
    token: String,
}

impl Proofs {
    fn statement(&self, role: &str, nonce: &str) -> Vec<u8> {
        format!("{role} {} {nonce}", self.token).into()
    }

    fn give(&self, mut stream: &TcpStream, role: &str, nonce: &str) -> io::Result<()> {
        writeln!(stream, "{}", signature(self.cookie.as_bytes(), &self.statement(role, nonce)))
    }

    fn demand(&self, stream: &TcpStream, role: &str, nonce: &str) -> Result<()> {
        let is_right = is_signature(&read_word(stream)?, self.cookie.as_bytes(), &self.statement(role, nonce));
        ensure!(is_right, "the {role} is not of this job");
        Ok(stream.set_read_timeout(None)?)
    }
}

/// The connection leads to [`bootstrap::install_script`]. It fails if the node is silent for `silence_limit`.
pub fn start(
    program: &str,
    cookie_variable: &str,
    host: &str,
    silence_limit: Duration,
    vars: &Vars,
) -> Result<AgentConnection> {
    let proofs = Proofs { cookie: cookie(cookie_variable, vars)?, token: random::id()? };
    let listener = TcpListener::bind(own_address_towards(host)?)?;
    listener.set_nonblocking(true)?;
    let mut command = Command::new(program);
    command.arg(host).arg(std::env::current_exe()?);
    command.args([ARGUMENT, &listener.local_addr()?.to_string(), &proofs.token, cookie_variable]);
    let AgentConnection { mut output, finish, .. } = AgentConnection::to_command(command, Some)?;
    let program_ends = std::thread::spawn(move || {
        let _ = io::copy(&mut output, &mut io::sink());
        finish()
    });

    let (admit, admitted) = mpsc::channel();
    let stream = loop {
        while let Ok((stream, _)) = listener.accept() {
            let proofs = proofs.clone();
            let admit = admit.clone();
            std::thread::Builder::new().spawn(move || answer(stream, &proofs, &admit))?;
        }
        match admitted.recv_timeout(ACCEPT_INTERVAL) {
            Ok(stream) => break stream,
            Err(_) if program_ends.is_finished() => bail!(program_ends.join().unwrap_or_default()),
            Err(_) => {}
        }
    };
    SockRef::from(&stream).set_tcp_user_timeout(Some(silence_limit))?;
    // The program may wait for a dead node for as long as the scheduler does.
    let how = format!("the task of {program} has hung up, or is silent");
    let output = Box::new(BufReader::new(stream.try_clone()?));
    Ok(AgentConnection { input: Box::new(stream), output, finish: Box::new(|| how) })
}

fn answer(stream: TcpStream, proofs: &Proofs, admit: &Sender<TcpStream>) -> Result<()> {
    prepare(&stream)?;
    let nonce = read_word(&stream)?;
    proofs.demand(&stream, "agent", &nonce)?;
    proofs.give(&stream, "head", &nonce)?;
    Ok(admit.send(stream)?)
}

/// The task's side. It returns only if it fails.
pub fn call_head(arguments: &[OsString], vars: &Vars) -> Result<i32> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let [address, token, cookie_variable] = &words[..] else { bail!("{ARGUMENT} is for rsrun's own use") };
    let proofs = Proofs { cookie: cookie(cookie_variable, vars)?, token: token.to_string() };
    let mut stream = TcpStream::connect_timeout(&address.parse()?, TIMEOUT)
        .with_context(|| format!("cannot reach the rsrun that started the job, at {address}"))?;
    prepare(&stream)?;
    let nonce = random::id()?;
    writeln!(stream, "{nonce}")?;
    proofs.give(&stream, "agent", &nonce)?;
    proofs
        .demand(&stream, "head", &nonce)
        .with_context(|| format!("the rsrun at {address} has not accepted this task"))?;
    let socket = OwnedFd::from(stream);
    let mut shell = Command::new("/bin/sh");
    Err(shell.args(["-c", &bootstrap::install_script()]).stdin(socket.try_clone()?).stdout(socket).exec().into())
}

fn cookie(variable: &str, vars: &Vars) -> Result<String> {
    vars.text(variable).map(String::from).with_context(|| format!("{variable} is not set"))
}

fn own_address_towards(host: &str) -> Result<SocketAddr> {
    // Connecting a datagram socket sends nothing.
    let route = |any: &str| -> io::Result<SocketAddr> {
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect((host, 1))?;
        Ok(SocketAddr::new(socket.local_addr()?.ip(), 0))
    };
    route("0.0.0.0").or_else(|_| route("::")).with_context(|| format!("cannot find a route to {host}"))
}

fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))
}

#[expect(clippy::unbuffered_bytes, reason = "what follows the line is for another program")]
fn read_word(stream: &TcpStream) -> Result<String> {
    let line = stream.take(MAX_WORD_BYTES).bytes().take_while(|byte| !matches!(byte, Ok(b'\n')));
    Ok(String::from_utf8(line.collect::<io::Result<_>>()?)?)
}
