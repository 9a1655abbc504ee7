//! A job's store, with its check of each caller, beside PyTorch's libuv server.
//!
//! Usage: cargo run --release --example store [ROUNDS]. It needs 17,000 open files. The servers take turns, and each
//! figure is a median.
//!
//! No round has finished yet: with no name server at hand, libuv's server can pause for 5 s after every 100 connections.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

const CLIENTS: usize = 16_000;
const GLOO_RANKS: usize = 1024;
const LIBUV: &str = "import os, resource, sys, torch.distributed as dist
store = dist.TCPStore('127.0.0.1', 0, is_master=True, wait_for_workers=False)
print(store.port, os.getpid(), flush=True)
sys.stdin.read()";

const VALIDATE: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];
const PING: [u8; 5] = [13, 0, 0, 0, 0];
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
const WAIT: u8 = 6;
const MULTI_GET: u8 = 10;

struct Server {
    process: Child,
    port: u16,
    pid: u32,
}

impl Server {
    fn start(program: &str, arguments: &[&str]) -> Server {
        let mut command = Command::new(format!("{}/../../.venv/bin/{program}", env!("CARGO_MANIFEST_DIR")));
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut process = command.spawn().expect("scripts/install has run");
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (port, pid) = line.split_once(' ').unwrap();
        Server { process, port: port.parse().unwrap(), pid: pid.parse().unwrap() }
    }

    fn cpu_seconds(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
        let times = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
        times.map(|text| text.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
    }

    /// The server's CPU time and the wall time, in milliseconds.
    fn time(&self, work: impl FnOnce()) -> [f64; 2] {
        let (cpu, start) = (self.cpu_seconds(), Instant::now());
        work();
        let wall = start.elapsed().as_secs_f64();
        [(self.cpu_seconds() - cpu) * 1e3, wall * 1e3]
    }

    fn connect(&self, count: usize) -> Vec<TcpStream> {
        let open = |_| {
            let mut client = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
            client.set_nodelay(true).unwrap();
            client.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            // So that closed clients do not use up the ports.
            socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
            client.write_all(&[VALIDATE, PING].concat()).unwrap();
            client.read_exact(&mut [0; 4]).unwrap();
            client
        };
        (0..count).map(open).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().unwrap();
    }
}

fn field(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&(bytes.as_ref().len() as u64).to_le_bytes(), bytes.as_ref()].concat()
}

fn on_key(operation: u8, key: &str, rest: &[u8]) -> Vec<u8> {
    [&[operation], &field(key)[..], rest].concat()
}

fn on_list(operation: u8, key: &str, repeats: usize) -> Vec<u8> {
    [&[operation], &(repeats as u64).to_le_bytes()[..], &field(key).repeat(repeats)].concat()
}

fn await_all(clients: &[TcpStream], reply_bytes: usize) {
    let mut reply = vec![0; reply_bytes];
    clients.iter().for_each(|mut client| client.read_exact(&mut reply).unwrap());
}

fn ask_all(clients: &[TcpStream], request: &[u8], reply_bytes: usize) {
    clients.iter().for_each(|mut client| client.write_all(request).unwrap());
    await_all(clients, reply_bytes);
}

fn requests(server: &Server) -> Vec<[f64; 2]> {
    let clients = server.connect(64);
    let set = [on_key(SET, "key", &field([7; 64])), PING.into()].concat();
    let kinds = [(set, 4), (on_key(GET, "key", &[]), 72), (on_key(ADD, "sum", &1i64.to_le_bytes()), 8)];
    kinds.map(|(request, reply)| server.time(|| (0..1000).for_each(|_| ask_all(&clients, &request, reply)))).into()
}

/// The barrier is the one that every version of PyTorch has: ADD, WAIT, and a SET by the last.
fn many_clients(server: &Server) -> Vec<[f64; 2]> {
    let mut clients = Vec::new();
    let connecting = server.time(|| clients = server.connect(CLIENTS));
    let barrier = server.time(|| {
        ask_all(&clients, &on_key(ADD, "arrived", &1i64.to_le_bytes()), 8);
        ask_all(&clients, &on_list(WAIT, "open", 1), 0);
        ask_all(&clients[..1], &on_key(SET, "open", &field("1")), 0);
        await_all(&clients[1..], 1);
    });
    vec![connecting, barrier]
}

/// Each rank publishes its address, and then waits for, checks and gets each other's.
fn gloo_start(server: &Server) -> Vec<[f64; 2]> {
    let (clients, key) = (server.connect(GLOO_RANKS), |rank: usize| format!("/default_pg/0//cpu//0/{rank}"));
    vec![server.time(|| {
        (0..GLOO_RANKS).for_each(|rank| ask_all(&clients[rank..=rank], &on_key(SET, &key(rank), &field([7; 184])), 0));
        for key in (0..GLOO_RANKS).map(key) {
            ask_all(&clients, &on_list(WAIT, &key, 1), 1);
            ask_all(&clients, &on_list(CHECK, &key, 1), 1);
            ask_all(&clients, &on_key(GET, &key, &[]), 192);
        }
    })]
}

/// The slowest of another client's pings, while one sends the longest lists and one never reads its replies.
fn beside_hogs(server: &Server) -> Vec<[f64; 2]> {
    let (clients, has_ended) = (server.connect(3), AtomicBool::new(false));
    ask_all(&clients[..1], &[on_key(SET, "large", &field(vec![7; 8 << 20])), PING.into()].concat(), 4);
    let slowest = std::thread::scope(|scope| {
        scope.spawn(|| {
            ask_all(&clients[0..1], &on_key(GET, "large", &[]).repeat(100), 0);
            while !has_ended.load(Ordering::Relaxed) {
                ask_all(&clients[1..2], &on_list(MULTI_GET, "key", 100_000), 100_000 * 72);
            }
        });
        let pings = (0..200).map(|_| {
            std::thread::sleep(Duration::from_millis(5));
            server.time(|| ask_all(&clients[2..], &PING, 4))
        });
        let slowest = pings.max_by(|a, b| a[1].total_cmp(&b[1]));
        has_ended.store(true, Ordering::Relaxed);
        slowest
    });
    slowest.into_iter().collect()
}

fn main() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let starts =
        [("rsrun", &["--no-python", "sh", "-c", "echo $MASTER_PORT $PPID; cat"][..]), ("python", &["-c", LIBUV])];
    let run_all = |(program, arguments)| {
        let server = Server::start(program, arguments);
        [requests, many_clients, gloo_start, beside_hogs].map(|scenario| scenario(&server)).concat()
    };
    let count = std::env::args().nth(1).map_or(1, |count| count.parse().expect("a number of rounds"));
    let rounds: Vec<_> = (0..count).map(|_| starts.map(run_all)).collect();
    println!("{:34} {:>30} {:>30}", "", "CPU ms: rsrun, libuv, ratio", "wall ms: rsrun, libuv, ratio");
    let names = ["64,000 SET and PING", "64,000 GET", "64,000 ADD", "16,000 clients connect", "their barrier"];
    for (row, name) in names.iter().chain(&["gloo's start, 1,024 ranks", "slowest ping beside two hogs"]).enumerate() {
        let median = |server: usize, clock: usize| {
            let mut times: Vec<f64> = rounds.iter().map(|round| round[server][row][clock]).collect();
            times.sort_by(f64::total_cmp);
            times[count / 2]
        };
        let columns = [0, 1].map(|clock| {
            let (ours, theirs) = (median(0, clock), median(1, clock));
            format!("{ours:12.0} {theirs:9.0} {:7.2}", theirs / ours)
        });
        println!("{name:34} {}", columns.join(" "));
    }
}
