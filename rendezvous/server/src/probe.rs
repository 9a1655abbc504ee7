//! Tries and measures the way to another agent.
//!
//! The other side greets each connection with its token, and then acknowledges every burst with one byte.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rsrun_proto::job::network::{ProbeResult, Target};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};

use crate::Listener;

/// Covers two lost SYN packets.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Once one address has answered, how much longer to wait for one that promises as much, which covers one lost
/// packet, and for one that promises less.
const TIMEOUT_FOR_RIVAL: Duration = Duration::from_millis(1300);
const TIMEOUT_FOR_LESSER: Duration = Duration::from_millis(300);

static PIECE: [u8; 64 << 10] = [0; 64 << 10];
/// Well above what a rate limit lets through at once.
const PIECES_PER_BURST: usize = 16;
/// The first also opens the congestion window.
const BURSTS: usize = 2;
const LONGEST_BURST: Duration = Duration::from_millis(200);
/// So short a measurement is rough, and overrules sysfs only by this factor.
const UPSET: u32 = 3;
/// One burst may be slow just because a process was not scheduled.
const TRIES_FOR_AN_EQUAL: usize = 3;
/// Below 1 Gbit/s. Against such a leader, a challenger must not lose just because a process was not scheduled.
const SUSPICIOUSLY_SLOW: Duration = Duration::from_millis(10);
const TRIES_AGAINST_A_SLOW_LEADER: usize = 4;

/// Answers in the background.
pub fn answer(listener: Listener, token: u64) {
    tokio::spawn(async move {
        loop {
            tokio::spawn(timeout(4 * TIMEOUT, acknowledge(listener.accept().await.0, token)));
        }
    });
}

async fn acknowledge(mut stream: TcpStream, token: u64) -> io::Result<()> {
    stream.write_u64(token).await?;
    let mut piece = PIECE.to_vec();
    for _ in 0..BURSTS {
        for _ in 0..PIECES_PER_BURST {
            stream.read_exact(&mut piece).await?;
        }
        stream.write_u8(0).await?;
    }
    Ok(())
}

async fn reach(ip: IpAddr, port: u16, token: u64) -> Result<TcpStream, String> {
    let mut stream = TcpStream::connect(SocketAddr::new(ip, port)).await.map_err(|error| describe(&error))?;
    match stream.read_u64().await {
        Ok(answer) if answer == token => Ok(stream),
        _ => Err("is answered by something else".into()),
    }
}

/// What a failure to connect says about the address, as the rest of a sentence.
pub fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::ConnectionRefused => "refuses connections".into(),
        ErrorKind::TimedOut => "does not answer, as if its packets were dropped".into(),
        _ => format!("cannot be reached: {error}"),
    }
}

/// `own` holds this machine's addresses, each with its interface.
pub async fn probe(target: &Target, own: &[(IpAddr, String)]) -> Vec<ProbeResult> {
    let interface_of = |ip: IpAddr| own.iter().find(|(other, _)| *other == ip).map(|(_, name)| name.clone());
    let mut findings = vec![None; target.addresses.len()];
    let mut calls = JoinSet::new();
    for (index, address) in target.addresses.iter().enumerate() {
        if address.ip.is_loopback() || interface_of(address.ip).is_some() {
            findings[index] = Some(Err("is an address that the caller has too".into()));
        } else {
            let call = reach(address.ip, target.port, target.token);
            calls.spawn(async move { (index, call.await) });
        }
    }
    let start = Instant::now();
    let mut first_answer = None;
    loop {
        let tried = || target.addresses.iter().zip(&findings).filter(|(address, _)| address.eligible);
        let best =
            tried().filter(|(_, finding)| matches!(finding, Some(Ok(_)))).map(|(address, _)| address.quality).max();
        let has_rival = tried().any(|(address, finding)| finding.is_none() && Some(address.quality) >= best);
        let deadline = match best {
            None => start + TIMEOUT,
            Some(_) => {
                *first_answer.get_or_insert(Instant::now())
                    + if has_rival { TIMEOUT_FOR_RIVAL } else { TIMEOUT_FOR_LESSER }
            }
        };
        let Ok(Some(Ok((index, outcome)))) = timeout_at(deadline, calls.join_next()).await else { break };
        let source =
            |stream: TcpStream| stream.local_addr().ok().and_then(|local| interface_of(local.ip())).unwrap_or_default();
        findings[index] = Some(outcome.map(source));
    }
    findings.into_iter().map(|finding| finding.unwrap_or_else(|| Err(describe(&ErrorKind::TimedOut.into())))).collect()
}

/// The index of the fastest address, and then those of its equals, which promise the same and are not much slower.
pub async fn race(target: &Target) -> Vec<usize> {
    let (winner, record) = find_fastest(target).await;
    let mut winners = vec![winner];
    for (index, address) in target.addresses.iter().enumerate() {
        let is_candidate = index != winner && address.quality == target.addresses[winner].quality;
        let limit = LONGEST_BURST.min(record * UPSET);
        for _ in 0..if is_candidate { TRIES_FOR_AN_EQUAL } else { 0 } {
            if best_burst(address.ip, target, limit).await.is_some() {
                winners.push(index);
                break;
            }
        }
    }
    winners
}

/// A challenger's bursts are cut off once they cannot win, so a slow network costs no time unless it promised the most.
async fn find_fastest(target: &Target) -> (usize, Duration) {
    let mut winner = 0;
    let mut record = LONGEST_BURST * UPSET;
    for (index, address) in target.addresses.iter().enumerate() {
        let limit = if index == 0 { LONGEST_BURST } else { LONGEST_BURST.min(record / UPSET) };
        let tries = if index > 0 && record > SUSPICIOUSLY_SLOW { TRIES_AGAINST_A_SLOW_LEADER } else { 1 };
        for _ in 0..tries {
            if let Some(time) = best_burst(address.ip, target, limit).await {
                winner = index;
                record = time;
                break;
            }
        }
    }
    (winner, record)
}

/// `None` if the first burst took longer than `limit`.
async fn best_burst(ip: IpAddr, target: &Target, limit: Duration) -> Option<Duration> {
    let mut stream = timeout(TIMEOUT, reach(ip, target.port, target.token)).await.ok()?.ok()?;
    // What is still queued at the end must not be sent into the job's first seconds.
    let _ = stream.set_zero_linger();
    let mut times = Vec::new();
    for _ in 0..BURSTS {
        let start = Instant::now();
        if !matches!(timeout(limit, burst(&mut stream)).await, Ok(Ok(_))) || start.elapsed() > limit {
            break;
        }
        times.push(start.elapsed());
    }
    times.into_iter().min()
}

async fn burst(stream: &mut TcpStream) -> io::Result<u8> {
    stream.set_nodelay(true)?;
    for _ in 0..PIECES_PER_BURST {
        stream.write_all(&PIECE).await?;
    }
    stream.read_u8().await
}
