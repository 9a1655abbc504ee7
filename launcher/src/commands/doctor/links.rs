//! Tries the way to every other node, and measures it to a few.
//!
//! The answering side sends its token and its clock, and then acknowledges each piece that it is sent with one byte. A caller
//! that begins with the answering side's secret gets a test of RDMA instead.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use rsrun_server::probe::describe;
use rsrun_sys::random;
use serde::{Deserialize, Serialize};

use crate::os::vars::Vars;

const TIMEOUT: Duration = Duration::from_secs(4);
const CALLERS: usize = 64;
pub const MEASURING_TIME: Duration = Duration::from_millis(300);
const PIECE_BYTES: usize = 256 << 10;
/// Three partners tell a slow node from a slow path.
const PARTNERS: usize = 3;
/// A path is slow if the usual one is more than this many times as fast.
const SLOW_FACTOR: f64 = 3.0;
const FURTHER_TRIES: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct ProbeAddress {
    pub host: String,
    pub address: SocketAddr,
    token: u64,
    /// Unlike the token, only the job's nodes know it.
    secret: u64,
}

/// What one node has found. The keys are node ranks.
#[derive(Default, Serialize, Deserialize)]
pub struct LinkResults {
    /// What was seen instead of an answer, as the rest of a sentence.
    pub unreachable: BTreeMap<usize, String>,
    /// Bytes per second. 0 for a path that connects and then stalls.
    pub rates: BTreeMap<usize, f64>,
    /// By how many seconds this node's clock is surely ahead of node 0's.
    pub clock_offset: Option<f64>,
}

pub fn start_answering(vars: &Vars) -> Result<ProbeAddress> {
    let ip: IpAddr = vars.text("RSRUN_ADDRESS").context("RSRUN_ADDRESS is not set")?.parse()?;
    let listener = TcpListener::bind((ip, 0))?;
    let token = random::word()?;
    let secret = random::word()?;
    let probe_address = ProbeAddress {
        host: hostname::get()?.to_string_lossy().into(),
        address: listener.local_addr()?,
        token,
        secret,
    };
    thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let _ = thread::Builder::new().spawn(move || answer(caller, token, secret));
        }
    });
    Ok(probe_address)
}

fn answer(mut caller: TcpStream, token: u64, secret: u64) -> io::Result<()> {
    caller.set_nodelay(true)?;
    caller.set_read_timeout(Some(TIMEOUT))?;
    caller.write_all(&[token.to_le_bytes(), clock().to_le_bytes()].concat())?;
    let mut piece = vec![0; PIECE_BYTES];
    loop {
        let (start, rest) = piece.split_at_mut(size_of_val(&secret));
        caller.read_exact(start)?;
        if start == secret.to_le_bytes() {
            return rsrun_comm::rail_test::answer(caller).map_err(io::Error::other);
        }
        caller.read_exact(rest)?;
        caller.write_all(&[0])?;
    }
}

pub fn call_for_rail_test(probe_address: &ProbeAddress) -> io::Result<TcpStream> {
    let (mut stream, _) = call(probe_address)?;
    stream.write_all(&probe_address.secret.to_le_bytes()).map(|()| stream)
}

fn clock() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Also returns the least by which our clock is ahead of the other's, or behind it.
fn call(probe_address: &ProbeAddress) -> io::Result<(TcpStream, f64)> {
    let before = clock();
    let mut stream = TcpStream::connect_timeout(&probe_address.address, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let mut greeting = [[0; 8]; 2];
    stream.read_exact(greeting.as_flattened_mut())?;
    if u64::from_le_bytes(greeting[0]) != probe_address.token {
        return Err(io::Error::other("something else answers"));
    }
    let theirs = f64::from_le_bytes(greeting[1]);
    Ok((stream, theirs.max(before).min(clock()) - theirs))
}

fn rate(probe_address: &ProbeAddress) -> f64 {
    let measure = || -> io::Result<f64> {
        let (mut stream, _) = call(probe_address)?;
        let piece = vec![0; PIECE_BYTES];
        let start = Instant::now();
        let mut pieces = 0;
        while start.elapsed() < MEASURING_TIME {
            stream.write_all(&piece)?;
            pieces += 1;
        }
        stream.read_exact(&mut vec![0; pieces])?;
        Ok((pieces * PIECE_BYTES) as f64 / start.elapsed().as_secs_f64())
    };
    measure().unwrap_or(0.0)
}

impl LinkResults {
    pub fn measure(probe_addresses: &[ProbeAddress], own: usize) -> LinkResults {
        let nodes = probe_addresses.len();
        let mut links = LinkResults::default();
        // Each node starts with another peer, so that none is called by all at once.
        let peers: Vec<usize> = (1..nodes).map(|distance| (own + distance) % nodes).collect();
        for batch in peers.chunks(CALLERS) {
            thread::scope(|scope| {
                let calls: Vec<_> =
                    batch.iter().map(|&peer| (peer, scope.spawn(move || call(&probe_addresses[peer])))).collect();
                for (peer, outcome) in calls {
                    match outcome.join().expect("a call does not panic") {
                        Ok((_, offset)) if peer == 0 => links.clock_offset = Some(offset),
                        Ok(_) => {}
                        Err(error) => drop(links.unreachable.insert(peer, symptom(error))),
                    }
                }
            });
        }
        let partners = peers.iter().step_by(peers.len().div_ceil(PARTNERS).max(1));
        let partners = partners.filter(|peer| !links.unreachable.contains_key(peer));
        links.rates = partners.map(|&peer| (peer, rate(&probe_addresses[peer]))).collect();
        links
    }

    /// The first measurements ran all at once, and may have got in each other's way.
    pub fn measure_slow_ones_again(&mut self, probe_addresses: &[ProbeAddress], usual: f64) {
        for (&peer, best) in self.rates.iter_mut().filter(|(_, rate)| **rate > 0.0) {
            for _ in 0..FURTHER_TRIES {
                if is_slow(*best, usual) {
                    *best = best.max(rate(&probe_addresses[peer]));
                }
            }
        }
    }
}

fn symptom(error: io::Error) -> String {
    describe(&if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { error })
}

pub fn usual_rate(all: &[LinkResults]) -> f64 {
    upper_quartile(all.iter().flat_map(|links| links.rates.values().copied()).collect())
}

/// In a small job, most paths may touch the one slow node.
pub fn upper_quartile(mut rates: Vec<f64>) -> f64 {
    rates.sort_by(f64::total_cmp);
    rates.get(rates.len() * 3 / 4).copied().unwrap_or(0.0)
}

pub fn is_slow(rate: f64, usual: f64) -> bool {
    rate * SLOW_FACTOR < usual
}
