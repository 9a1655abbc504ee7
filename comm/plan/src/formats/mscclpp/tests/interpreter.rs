//! Runs a plan's JSON as a GPU would, and shares nothing with the reader or the verifier.
//!
//! Threads, ports and callers take turns at random, one byte at a time. Bytes go to threads differently in every
//! operation, and packets have their real addresses. Writes are visible at once, so relaxed signals do order data.

use std::collections::{HashMap, VecDeque};

use serde_json::Value;

use crate::tests::Dice;

const CALLS: u64 = 4;
const THREADS: usize = 3;

/// A rank, a buffer (input, output or scratch), and an offset.
type Address = (usize, usize, usize);
/// A kind, the signalling rank, the waiting rank, and a number.
type Counter = (usize, usize, usize, usize);
const PORT: usize = 1;
const SEMAPHORE: usize = 3;

#[derive(Clone, Copy)]
struct Place {
    address: Address,
    is_packet: bool,
}

#[derive(Clone)]
enum Instruction {
    /// Adds to the thread's register.
    Load(Place),
    Store(Place),
    Clear,
    Signal(Counter),
    Wait(Counter),
    /// Each instruction is for the port, and runs there later.
    Request(Counter, Vec<Instruction>),
    /// Copies a packet without looking at its flag.
    CopyRaw(Address, Address),
    Flush(Counter),
    /// A meeting's rank and id, and how many threads it needs.
    Arrive((usize, usize), usize),
    Leave((usize, usize)),
}

/// A thread or a port.
#[derive(Default)]
struct Agent {
    rank: usize,
    program: Vec<Instruction>,
    /// Each with its call.
    todo: VecDeque<(Instruction, u64)>,
    register: u64,
    generation: usize,
}

struct Machine<'a> {
    plan: &'a Value,
    chunk_bytes: usize,
    /// A value and a packet's flag. Values are hashes, and a sum of hashes stands for a reduction.
    memory: HashMap<Address, (u64, u64)>,
    counts: HashMap<Counter, usize>,
    /// How many threads have arrived, and how often it has opened.
    meetings: HashMap<(usize, usize), (usize, usize)>,
    agents: Vec<Agent>,
    ports: HashMap<Counter, usize>,
    calls: Vec<u64>,
}

fn int(value: &Value) -> usize {
    value.as_u64().unwrap_or(0) as usize
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn position(names: &[&str], value: &Value) -> usize {
    names.iter().position(|name| value == name).unwrap_or(0)
}

fn input(call: u64, rank: usize, offset: usize) -> u64 {
    let seed = (call << 40 | (rank as u64) << 20 | offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (seed ^ seed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(23)
}

/// With `ports_finish`, a call does not end before its ports have.
pub fn run(plan: &Value, chunk_bytes: usize, ports_finish: bool, dice: &mut Dice) -> Result<(), &'static str> {
    let ranks = list(&plan["gpus"]).len();
    let (memory, counts, meetings, agents, ports) = Default::default();
    let mut machine = Machine { plan, chunk_bytes, memory, counts, meetings, agents, ports, calls: vec![0; ranks] };
    for (rank, gpu) in list(&plan["gpus"]).iter().enumerate() {
        for (id, semaphore) in list(&gpu["semaphores"]).iter().enumerate() {
            machine.counts.insert((SEMAPHORE, rank, rank, id), int(&semaphore["init_value"]));
        }
        for block in list(&gpu["threadblocks"]) {
            let mut compiler = Compiler { plan, gpu, block, rank, chunk_bytes, threads: Default::default() };
            list(&block["ops"]).iter().for_each(|operation| compiler.operation(operation, None, dice));
            machine.agents.extend(compiler.threads.map(|program| Agent { rank, program, ..Agent::default() }));
        }
    }
    // The first in this order that can go on does, so some get far ahead. The lowest numbers are the callers.
    let threads = machine.agents.len();
    let mut order = Vec::new();
    loop {
        while order.len() < ranks + machine.agents.len() {
            order.insert(dice.below(order.len() + 1), order.len());
        }
        let mut moved = None;
        for (place, &number) in order.iter().enumerate() {
            let went_on = match number.checked_sub(ranks) {
                None => machine.call(number, if ports_finish { machine.agents.len() } else { threads })?,
                Some(agent) => machine.advance(agent),
            };
            if went_on {
                moved = Some(place);
                break;
            }
        }
        match moved {
            None if machine.calls.iter().all(|&calls| calls > CALLS) => return Ok(()),
            None => return Err("deadlock"),
            Some(place) if dice.below(12) == 0 => {
                let number = order.remove(place);
                order.insert(dice.below(order.len() + 1), number);
            }
            Some(_) => {}
        }
    }
}

impl Machine<'_> {
    fn bytes(&self, key: &str) -> usize {
        int(&self.plan["gpus"][0][key]) * self.chunk_bytes
    }

    fn resolve(&self, (rank, buffer, offset): Address, call: u64) -> Address {
        let [inputs, outputs] = ["input_chunks", "output_chunks"].map(|key| self.bytes(key));
        let [own, other] = if buffer == 0 { [inputs, outputs] } else { [outputs, inputs] };
        match buffer {
            2 if self.plan["use_double_scratch_buffer"] == true => (rank, 2 + call as usize % 2, offset),
            0 | 1 if self.plan["inplace"] == true => (rank, 0, offset + if own < other { rank * own } else { 0 }),
            _ => (rank, buffer, offset),
        }
    }

    /// Once the first `agents` have finished on this rank, checks its result and starts its next call.
    fn call(&mut self, rank: usize, agents: usize) -> Result<bool, &'static str> {
        let (call, ranks) = (self.calls[rank], self.calls.len());
        if call > CALLS || self.agents[..agents].iter().any(|agent| agent.rank == rank && !agent.todo.is_empty()) {
            return Ok(false);
        }
        let outputs = self.bytes("output_chunks");
        let share = outputs / ranks;
        let total = |offset| (0..ranks).fold(0, |sum: u64, from| sum.wrapping_add(input(call, from, offset)));
        for offset in 0..outputs {
            let wanted = match self.plan["collective"].as_str().unwrap() {
                "allreduce" => total(offset),
                "reducescatter" => total(rank * outputs + offset),
                "allgather" => input(call, offset / share, offset % share),
                _ => input(call, offset / share, rank * share + offset % share),
            };
            let found = self.memory.remove(&self.resolve((rank, 1, offset), call));
            if call > 0 && found.map(|(value, _)| value) != Some(wanted) {
                return Err("wrong result");
            }
        }
        for offset in 0..self.bytes("input_chunks") {
            self.memory.insert(self.resolve((rank, 0, offset), call), (input(call + 1, rank, offset), 0));
        }
        self.calls[rank] += 1;
        for agent in self.agents.iter_mut().filter(|agent| agent.rank == rank && call < CALLS) {
            agent.todo.extend(agent.program.iter().map(|instruction| (instruction.clone(), call + 1)));
        }
        Ok(true)
    }

    fn cells(&self, Place { address: (rank, buffer, offset), is_packet }: Place, call: u64) -> [Address; 2] {
        (if is_packet { [2 * offset, 2 * offset + 1] } else { [offset; 2] })
            .map(|at| self.resolve((rank, buffer, at), call))
    }

    /// Returns whether the agent could do its next instruction.
    fn advance(&mut self, number: usize) -> bool {
        let Some((instruction, call)) = self.agents[number].todo.pop_front() else { return false };
        let is_done = self.perform(number, &instruction, call);
        if !is_done {
            self.agents[number].todo.push_front((instruction, call));
        }
        is_done
    }

    fn perform(&mut self, number: usize, instruction: &Instruction, call: u64) -> bool {
        let read = |address| self.memory.get(&address).copied().unwrap_or((1, 0));
        match *instruction {
            Instruction::Load(place) => {
                let cells = self.cells(place, call).map(read);
                if place.is_packet && cells.iter().any(|&(_, flag)| flag != call) {
                    return false;
                }
                self.agents[number].register = self.agents[number].register.wrapping_add(cells[0].0);
            }
            Instruction::Store(place) => {
                let content = (self.agents[number].register, if place.is_packet { call } else { 0 });
                self.memory.extend(self.cells(place, call).map(|address| (address, content)));
            }
            Instruction::CopyRaw(from, to) => {
                let [from, to] = [from, to].map(|address| self.cells(Place { address, is_packet: true }, call));
                let contents = from.map(read);
                self.memory.extend(to.into_iter().zip(contents));
            }
            Instruction::Clear => self.agents[number].register = 0,
            Instruction::Signal(counter) => *self.counts.entry(counter).or_default() += 1,
            Instruction::Wait(counter) => match self.counts.get_mut(&counter) {
                Some(count @ 1..) => *count -= 1,
                _ => return false,
            },
            Instruction::Request(port, ref work) => {
                let agent = *self.ports.entry(port).or_insert_with(|| {
                    self.agents.push(Agent { rank: port.1, ..Agent::default() });
                    self.agents.len() - 1
                });
                self.agents[agent].todo.extend(work.iter().map(|each| (each.clone(), call)));
            }
            Instruction::Flush(port) => {
                return self.ports.get(&port).is_none_or(|&its| self.agents[its].todo.is_empty());
            }
            Instruction::Arrive(meeting, needed) => {
                let (arrived, generation) = self.meetings.entry(meeting).or_default();
                self.agents[number].generation = *generation;
                *arrived += 1;
                if *arrived == needed {
                    (*arrived, *generation) = (0, *generation + 1);
                }
            }
            Instruction::Leave(meeting) => return self.meetings[&meeting].1 > self.agents[number].generation,
        }
        true
    }
}

struct Compiler<'a> {
    plan: &'a Value,
    gpu: &'a Value,
    block: &'a Value,
    rank: usize,
    chunk_bytes: usize,
    threads: [Vec<Instruction>; THREADS],
}

impl<'a> Compiler<'a> {
    /// The entry of the rank's list that an id of the block stands for.
    fn entry(&self, lists: &str, [type_key, ids_key]: [&str; 2], kind: &Value, id: &Value) -> usize {
        let of_kind = list(&self.block[lists]).iter().filter(|entry| entry[type_key] == *kind);
        int(of_kind.flat_map(|entry| list(&entry[ids_key])).nth(int(id)).unwrap())
    }

    fn channels(&self, kind: &'a Value) -> impl Iterator<Item = &'a Value> + use<'a> {
        list(&self.gpu["channels"]).iter().filter(move |entry| entry["channel_type"] == *kind)
    }

    fn counter(&self, operation: &'a Value, k: usize) -> Counter {
        let kind = &operation["channel_type"];
        let index = self.entry("channels", ["channel_type", "channel_ids"], kind, &operation["channel_ids"][k]);
        let peers: Vec<usize> = self.channels(kind).flat_map(|entry| list(&entry["connected_to"])).map(int).collect();
        let number = peers[..index].iter().filter(|&&peer| peer == peers[index]).count();
        (position(&["memory", "port"], kind), self.rank, peers[index], number)
    }

    /// Where an operand starts, on each rank that it stands for.
    fn starts(&self, operation: &Value, operand: &Value) -> Vec<Address> {
        let at = |rank, buffer| (rank, position(&["i", "o", "s"], buffer), int(&operand["index"]) * self.chunk_bytes);
        if let Some(id) = operand.get("buffer_id") {
            let keys = ["access_channel_type", "remote_buffer_ids"];
            let remote =
                &self.gpu["remote_buffers"][self.entry("remote_buffer_refs", keys, &operation["channel_type"], id)];
            vec![at(int(&remote["rank"]), &remote["type"])]
        } else if let Some(id) = operand.get("switch_channel_id") {
            let index = self.entry("channels", ["channel_type", "channel_ids"], &"switch".into(), id);
            let entries = list(&self.gpu["channels"]).iter().filter(|entry| entry["channel_type"] == "switch");
            let mut groups = entries.flat_map(|entry| list(&entry["rank_groups"]).iter().map(move |its| (entry, its)));
            let (entry, group) = groups.nth(index).unwrap();
            list(&group["ranks"]).iter().map(|member| at(int(member), &entry["buffer_type"])).collect()
        } else {
            vec![at(self.rank, &operand["type"])]
        }
    }

    fn meet(&mut self, id: usize, blocks: usize) {
        let meeting = (self.rank, id);
        for thread in &mut self.threads {
            thread.extend([Instruction::Arrive(meeting, blocks * THREADS), Instruction::Leave(meeting)]);
        }
    }

    fn operation(&mut self, operation: &'a Value, window: Option<(usize, usize)>, dice: &mut Dice) {
        let name = operation["name"].as_str().unwrap();
        let is_port = operation["channel_type"] == "port";
        match name {
            "nop" => self.meet(1000 + int(&self.block["id"]), 1),
            "barrier" => self.meet(int(&operation["barrier_id"]), int(&operation["num_threadblocks"])),
            "pipeline" => {
                let [unit, chunks] = ["unit_size", "num_chunks"].map(|key| int(&operation["iter_context"][key]));
                for start in (0..chunks * self.chunk_bytes).step_by(unit) {
                    list(&operation["ops"]).iter().for_each(|inner| self.operation(inner, Some((start, unit)), dice));
                }
            }
            "sem_release" | "sem_acquire" => {
                for (k, id) in list(&operation["semaphore_ids"]).iter().enumerate() {
                    let act = if name == "sem_release" { Instruction::Signal } else { Instruction::Wait };
                    self.threads[k].push(act((SEMAPHORE, self.rank, self.rank, int(id))));
                }
            }
            "signal" | "rlxsignal" | "wait" | "rlxwait" | "flush" => {
                for k in 0..list(&operation["channel_ids"]).len() {
                    let own @ (kind, from, to, number) = self.counter(operation, k);
                    self.threads[k].push(match name {
                        "flush" => Instruction::Flush(own),
                        "wait" | "rlxwait" => Instruction::Wait((kind, to, from, number)),
                        _ if kind == PORT => Instruction::Request(own, vec![Instruction::Signal(own)]),
                        _ => Instruction::Signal(own),
                    });
                }
            }
            "glre" => {
                let to = &operation["dst_chunk"];
                let from = serde_json::json!({"switch_channel_id": operation["channel_ids"][0], "index": operation["buffer_offset"]});
                let work = self.moves(operation, &[from], std::slice::from_ref(to), window);
                self.share(work, dice);
            }
            "put" | "pws" | "pwsf" | "ppkt" | "rppkt" if is_port => self.on_ports(operation, window, dice),
            "copy" | "put" | "get" | "cpkt" | "upkt" | "ppkt" => {
                for (from, to) in list(&operation["src_buff"]).chunks(1).zip(list(&operation["dst_buff"]).chunks(1)) {
                    self.share(self.moves(operation, from, to, window), dice);
                }
            }
            _ => self
                .share(self.moves(operation, list(&operation["src_buff"]), list(&operation["dst_buff"]), window), dice),
        }
    }

    fn on_ports(&mut self, operation: &'a Value, window: Option<(usize, usize)>, dice: &mut Dice) {
        let name = operation["name"].as_str().unwrap();
        let sources = list(&operation["src_buff"]);
        if name == "rppkt" {
            self.share(self.moves(operation, sources, &[], window), dice);
            self.meet(1000 + int(&self.block["id"]), 1);
        }
        for (k, (from, to)) in sources.chunks(1).cycle().zip(list(&operation["dst_buff"]).chunks(1)).enumerate() {
            let raw = |byte: Vec<Instruction>| match byte[..] {
                [_, Instruction::Load(from), Instruction::Store(to)] if to.is_packet => {
                    vec![Instruction::CopyRaw(from.address, to.address)]
                }
                _ => byte,
            };
            let port = self.counter(operation, k);
            let mut work: Vec<_> = self.moves(operation, from, to, window).into_iter().flat_map(raw).collect();
            work.extend(name.starts_with("pws").then_some(Instruction::Signal(port)));
            self.threads[k].push(Instruction::Request(port, work));
            self.threads[k].extend((name == "pwsf").then_some(Instruction::Flush(port)));
        }
    }

    /// The instructions for each byte that the block handles.
    fn moves(
        &self,
        operation: &Value,
        from: &[Value],
        to: &[Value],
        window: Option<(usize, usize)>,
    ) -> Vec<Vec<Instruction>> {
        let name = operation["name"].as_str().unwrap();
        let alignment = int(&self.plan["buffer_alignment"]);
        let units = int(&to.first().unwrap_or(&from[0])["size"]) * self.chunk_bytes / alignment;
        let (slice, slices) = (int(&operation["tbg_info"]["tb_id"]), int(&operation["tbg_info"]["tbg_size"]).max(1));
        let length = |slice: usize| (units / slices + usize::from(slice < units % slices)) * alignment;
        let (skipped, taken) = window.filter(|_| !name.contains("pkt")).unwrap_or((0, usize::MAX));
        let offsets = ((0..slice).map(length).sum()..).take(length(slice)).skip(skipped).take(taken);
        let sums = name.starts_with("re") && name.ends_with("pkt");
        let reads_packets = |k: usize| matches!(name, "upkt" | "rppkt" | "gstorepkt") || sums && k > 0;
        let writes_packets = |k: usize| matches!(name, "cpkt" | "ppkt" | "rppkt" | "gstorepkt") || sums && k > 0;
        let places = |operands: &[Value], has_packets: &dyn Fn(usize) -> bool| -> Vec<Place> {
            let of_operand = |(k, operand)| {
                let is_packet = has_packets(k);
                self.starts(operation, operand).into_iter().map(move |address| Place { address, is_packet })
            };
            operands.iter().enumerate().flat_map(of_operand).collect()
        };
        let (mut sources, destinations) = (places(from, &reads_packets), places(to, &writes_packets));
        sources.rotate_left(usize::from(sums));
        let byte = |offset: usize| {
            let at = |&Place { address: (rank, buffer, start), is_packet }| Place {
                address: (rank, buffer, start + offset),
                is_packet,
            };
            let loads = sources.iter().map(at).map(Instruction::Load);
            [Instruction::Clear]
                .into_iter()
                .chain(loads)
                .chain(destinations.iter().map(at).map(Instruction::Store))
                .collect()
        };
        offsets.map(byte).collect()
    }

    fn share(&mut self, bytes: Vec<Vec<Instruction>>, dice: &mut Dice) {
        for (thread, byte) in (dice.below(THREADS)..).zip(bytes) {
            self.threads[thread % THREADS].extend(byte);
        }
    }
}
