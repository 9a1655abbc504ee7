//! A job's store, with its check of each caller, beside PyTorch's libuv server.
//!
//! Usage, as root: cargo run --release --example store -- [--local] [--unchecked] [ROUNDS [SCENARIO...]]. It needs
//! 17,000 open files. Each figure is a median. The clients are on the job's second node, or with `--local` on the
//! store's. `--unchecked` lets them in through `--store-allow`, which shows what the check costs. `RSRUN` names
//! another binary than the installed one.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, CpuSet, sched_setaffinity, setns, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use rsrun_sys::c10d::{self, ADD, CHECK, GET, MULTI_GET, SET, VALIDATE, WAIT};

const CLIENTS: usize = 16_000;
const GLOO_RANKS: usize = 1024;
const HOGS_TIME: Duration = Duration::from_secs(2);
const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const LIBUV: &str = "import os, socket, sys, torch.distributed as dist
listener = socket.create_server((sys.argv[1], 0))
address = listener.getsockname()
store = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
print(store.port, os.getpid(), flush=True)
sys.stdin.read()
os._exit(0)";

const PING: [u8; 5] = [c10d::PING, 0, 0, 0, 0];

/// What was timed, the server's CPU time and the wall time, in milliseconds.
type Row = (&'static str, [f64; 2]);
/// Gives rsrun's rows and libuv's.
type Scenario = fn(&Nodes) -> [Vec<Row>; 2];

const SERVERS: [fn(&Nodes) -> Server; 2] = [Server::rsrun, Server::libuv];
const SCENARIOS: [(&str, Scenario); 5] = [
    ("requests", requests),
    ("singly", |nodes| SERVERS.map(|start| one_by_one(&start(nodes)))),
    ("clients", |nodes| SERVERS.map(|start| many_clients(&start(nodes)))),
    ("gloo", gloo_start),
    ("hogs", |nodes| SERVERS.map(|start| beside_hogs(&start(nodes)))),
];

fn has_flag(flag: &str) -> bool {
    std::env::args().any(|word| word == flag)
}

/// Two nodes, each a network namespace and a core. New sockets and processes are on the one that was entered last.
///
/// They reach no name server, so libuv's server gives up at once on looking up its callers' names.
struct Nodes([File; 2]);

impl Nodes {
    fn new() -> Nodes {
        let nodes = Nodes([(); 2].map(|()| {
            unshare(CloneFlags::CLONE_NEWNET).expect("this runs as root");
            File::open("/proc/self/ns/net").unwrap()
        }));
        let first = format!("/proc/{}/fd/{}", std::process::id(), nodes.0[0].as_raw_fd());
        shell(&format!("ip link add eth0 type veth peer name eth0 netns {first}"));
        for (node, address) in ADDRESSES.iter().enumerate() {
            nodes.enter(node);
            // Once half of its ports are taken, `connect` spends longer on finding one than any server on answering.
            shell(&format!(
                "ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
                 echo 1024 65535 > /proc/sys/net/ipv4/ip_local_port_range"
            ));
        }
        for node in [0, 1] {
            nodes.enter(node);
            shell("until ip link show eth0 | grep -q 'state UP'; do sleep 0.1; done");
        }
        nodes
    }

    fn enter(&self, node: usize) {
        setns(&self.0[node], CloneFlags::CLONE_NEWNET).unwrap();
        keep_to_core(node);
    }

    fn start(&self, node: usize, program: &str, arguments: &[&str]) -> Child {
        self.enter(node);
        let installed = format!("{}/../../.venv/bin/{program}", env!("CARGO_MANIFEST_DIR"));
        let mut command = Command::new(std::env::var("RSRUN").ok().filter(|_| program == "rsrun").unwrap_or(installed));
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.spawn().expect("scripts/install has run")
    }
}

fn keep_to_core(core: usize) {
    let mut cores = CpuSet::new();
    cores.set(core).and_then(|()| sched_setaffinity(Pid::this(), &cores)).expect("cores 0 and 1 may be used");
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

struct Server {
    /// The first one serves. All end when their input does.
    processes: Vec<Child>,
    port: u16,
    pid: u32,
}

impl Server {
    fn rsrun(nodes: &Nodes) -> Server {
        let agent = |node: usize| {
            let place = ["--nnodes=2", "--master-addr", ADDRESSES[0], "--node-rank", &node.to_string()];
            let program = ["--no-python", "sh", "-c", "echo $MASTER_PORT $PPID; cat"];
            let opening = Vec::from_iter(has_flag("--unchecked").then_some("--store-allow=192.0.2.0/24"));
            nodes.start(node, "rsrun", &[opening.as_slice(), &place, &program].concat())
        };
        Server::once_ready(nodes, vec![agent(0), agent(1)])
    }

    fn libuv(nodes: &Nodes) -> Server {
        Server::once_ready(nodes, vec![nodes.start(0, "python", &["-c", LIBUV, ADDRESSES[0]])])
    }

    /// Leaves this process where the clients are.
    fn once_ready(nodes: &Nodes, mut processes: Vec<Child>) -> Server {
        nodes.enter(if has_flag("--local") { 0 } else { 1 });
        keep_to_core(1);
        let line = BufReader::new(processes[0].stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let (port, pid) = line.split_once(' ').unwrap();
        Server { processes, port: port.parse().unwrap(), pid: pid.parse().unwrap() }
    }

    fn cpu_seconds(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten();
        let times = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
        times.map(|text| text.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
    }

    fn time(&self, name: &'static str, work: impl FnOnce()) -> Row {
        let cpu = self.cpu_seconds();
        let start = Instant::now();
        work();
        let wall = start.elapsed().as_secs_f64();
        (name, [(self.cpu_seconds() - cpu) * 1e3, wall * 1e3])
    }

    /// `at_once` clients are waiting for their first reply at a time.
    fn connect(&self, count: usize, at_once: usize) -> Vec<TcpStream> {
        let open = |_| {
            let mut client = TcpStream::connect((ADDRESSES[0], self.port)).unwrap();
            client.set_nodelay(true).unwrap();
            client.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            // So that closed clients do not use up the ports.
            socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
            client.write_all(&[VALIDATE, PING].concat()).unwrap();
            client
        };
        let group = |_| {
            let clients: Vec<TcpStream> = (0..at_once).map(open).collect();
            await_all(&clients, 4);
            clients
        };
        (0..count / at_once).flat_map(group).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|process| drop(process.stdin.take()));
        self.processes.iter_mut().for_each(|process| drop(process.wait()));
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

/// Takes turns at each step, because a shared machine's speed drifts within seconds by more than the servers differ.
fn in_turns(
    name: &'static str,
    sides: &[(Server, Vec<TcpStream>); 2],
    steps: usize,
    step: impl Fn(usize, &[TcpStream]),
) -> [Row; 2] {
    let before = sides.each_ref().map(|(server, _)| server.cpu_seconds());
    let mut wall = [Duration::ZERO; 2];
    for (number, side) in (0..steps).flat_map(|number| [(number, 0), (number, 1)]) {
        let start = Instant::now();
        step(number, &sides[side].1);
        wall[side] += start.elapsed();
    }
    [0, 1].map(|side| (name, [(sides[side].0.cpu_seconds() - before[side]) * 1e3, wall[side].as_secs_f64() * 1e3]))
}

fn both_with_clients(nodes: &Nodes, count: usize) -> [(Server, Vec<TcpStream>); 2] {
    SERVERS.map(|start| {
        let server = start(nodes);
        let clients = server.connect(count, 1);
        (server, clients)
    })
}

fn requests(nodes: &Nodes) -> [Vec<Row>; 2] {
    let sides = both_with_clients(nodes, 64);
    let kinds = [
        ("64,000 SET and PING", [on_key(SET, "key", &field([7; 64])), PING.into()].concat(), 4),
        ("64,000 GET", on_key(GET, "key", &[]), 72),
        ("64,000 ADD", on_key(ADD, "sum", &1i64.to_le_bytes()), 8),
    ];
    let rows = kinds.map(|(name, request, reply)| {
        in_turns(name, &sides, 40, |_, clients| (0..25).for_each(|_| ask_all(clients, &request, reply)))
    });
    [0, 1].map(|side| rows.map(|pair| pair[side]).into())
}

/// What one caller waits for when the server has nothing else to do.
fn one_by_one(server: &Server) -> Vec<Row> {
    let mut clients = Vec::new();
    vec![server.time("16,000 connect, one at a time", || clients = server.connect(CLIENTS, 1))]
}

/// The barrier is the one that every version of PyTorch has: ADD, WAIT, and a SET by the last.
fn many_clients(server: &Server) -> Vec<Row> {
    let mut clients = Vec::new();
    let together = server.time("16,000 connect, 100 at a time", || clients = server.connect(CLIENTS, 100));
    let barrier = server.time("their barrier", || {
        ask_all(&clients, &on_key(ADD, "arrived", &1i64.to_le_bytes()), 8);
        ask_all(&clients, &on_list(WAIT, "open", 1), 0);
        ask_all(&clients[..1], &on_key(SET, "open", &field("1")), 0);
        await_all(&clients, 1);
    });
    vec![together, barrier]
}

/// Each rank publishes its address, which all wait for, check and get.
fn gloo_start(nodes: &Nodes) -> [Vec<Row>; 2] {
    let rows =
        in_turns("gloo's start, 1,024 ranks", &both_with_clients(nodes, GLOO_RANKS), GLOO_RANKS, |rank, clients| {
            let key = format!("/default_pg/0//cpu//0/{rank}");
            ask_all(&clients[rank..=rank], &on_key(SET, &key, &field([7; 184])), 0);
            ask_all(clients, &on_list(WAIT, &key, 1), 1);
            ask_all(clients, &on_list(CHECK, &key, 1), 1);
            ask_all(clients, &on_key(GET, &key, &[]), 192);
        });
    rows.map(|row| vec![row])
}

/// The slowest of another client's pings, while one sends the longest lists and one never reads its replies.
fn beside_hogs(server: &Server) -> Vec<Row> {
    let clients = server.connect(3, 1);
    let values = [on_key(SET, "key", &field([7; 64])), on_key(SET, "large", &field(vec![7; 8 << 20])), PING.into()];
    ask_all(&clients[..1], &values.concat(), 4);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut hog = &clients[1];
            let list = on_list(MULTI_GET, "key", 100_000);
            let mut reply = vec![0; 100_000 * 72];
            ask_all(&clients[..1], &on_key(GET, "large", &[]).repeat(100), 0);
            while hog.write_all(&list).and_then(|()| hog.read_exact(&mut reply)).is_ok() {}
        });
        let start = Instant::now();
        let mut pings = Vec::new();
        while start.elapsed() < HOGS_TIME {
            pings.push(server.time("slowest ping beside two hogs", || ask_all(&clients[2..], &PING, 4)));
            std::thread::sleep(Duration::from_millis(1));
        }
        clients[1].shutdown(Shutdown::Both).unwrap();
        pings.into_iter().max_by(|(_, a), (_, b)| a[1].total_cmp(&b[1])).into_iter().collect()
    })
}

fn print_medians(rounds: &[[Vec<Row>; 2]]) {
    for (row, (name, _)) in rounds[0][0].iter().enumerate() {
        let median = |server: usize, clock: usize| {
            let mut times: Vec<f64> = rounds.iter().map(|round| round[server][row].1[clock]).collect();
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        };
        let columns = [0, 1].map(|clock| {
            let ours = median(0, clock);
            let theirs = median(1, clock);
            format!("{ours:12.0} {theirs:9.0} {:7.2}", theirs / ours)
        });
        println!("{name:34} {}", columns.join(" "));
    }
}

fn main() {
    let words: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--local" && word != "--unchecked").collect();
    let count = words.first().map_or(1, |count| count.parse().expect("a number of rounds"));
    let find = |name: &String| {
        *SCENARIOS.iter().find(|(its, _)| its == name).expect("requests, singly, clients, gloo or hogs")
    };
    let chosen = if words.len() > 1 { words[1..].iter().map(find).collect() } else { SCENARIOS.to_vec() };
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let nodes = Nodes::new();
    println!("{:34} {:>30} {:>30}", "", "CPU ms: rsrun, libuv, ratio", "wall ms: rsrun, libuv, ratio");
    for (name, scenario) in chosen {
        let round = |number| {
            let rows = scenario(&nodes);
            let times = rows.each_ref().map(|rows| Vec::from_iter(rows.iter().map(|(_, times)| times)));
            eprintln!("{name}, round {number}: rsrun {:.0?}, libuv {:.0?}", times[0], times[1]);
            rows
        };
        print_medians(&Vec::from_iter((1..=count).map(round)));
    }
}
