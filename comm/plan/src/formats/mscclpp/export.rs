//! Writes a built-in algorithm as a plan that is in place.
//!
//! Each message gets a chunk of its receiver's scratch memory. In each round, a rank puts its messages there, signals,
//! waits for those that it needs, and folds. Peers on its node are reached by memory channels and others by ports.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::document::{
    COLLECTIVES, ChannelIds, DEFAULT_ALIGNMENT, JsonBuffer, JsonChannels, JsonGpu, JsonOperation, JsonPlan,
    MAX_CHANNELS_IN_OPERATION, MAX_OPERANDS, RemoteBuffer, RemoteBufferIds, ThreadBlock,
};
use super::scope::ChannelType;
use crate::{Algorithm, Collective, Fold, Layout, Plan, Round, Source, Span, partial_chunks};

/// Beyond this, a plan is too large to be proved when it is read back.
const MAX_RANKS: usize = 64;
const CHANNEL_TYPES: [ChannelType; 2] = [ChannelType::Memory, ChannelType::Port];

pub fn export(collective: Collective, algorithm: Algorithm, layout: &Layout) -> Result<String, String> {
    let Some((name, _)) = COLLECTIVES.into_iter().find(|(_, known)| *known == collective) else {
        return Err(format!("MSCCL++'s JSON has only {}", COLLECTIVES.map(|(name, _)| name).join(", ")));
    };
    if layout.ranks() > MAX_RANKS {
        return Err(format!("JSON is written for up to {MAX_RANKS} ranks"));
    }
    let plans: Vec<Plan> = (0..layout.ranks()).map(|rank| Plan::new(collective, algorithm, rank, layout)).collect();
    let mut document = JsonPlan {
        name: algorithm.to_string(),
        collective: name.into(),
        protocol: "Simple".into(),
        inplace: true,
        reuse_resources: false,
        use_double_scratch_buffer: false,
        buffer_alignment: Some(DEFAULT_ALIGNMENT),
        min_message_size: Some(0.into()),
        max_message_size: Some(u64::MAX.into()),
        gpus: Vec::new(),
    };
    // More blocks share the folds, and so have fewer operations each.
    let mut peers_in_block = MAX_CHANNELS_IN_OPERATION;
    loop {
        let mut mail = Mail::new(&plans);
        let gpu = |(rank, plan)| JsonWriter::new(collective, rank, plan, layout, peers_in_block, &mut mail).write(plan);
        document.gpus = plans.iter().enumerate().map(gpu).collect();
        match document.exceeded_limit() {
            None => return Ok(serde_json::to_string_pretty(&document).expect("its keys are strings") + "\n"),
            Some(limit) if peers_in_block == 1 => return Err(format!("{algorithm} does not fit into a plan: {limit}")),
            Some(_) => peers_in_block /= 2,
        }
    }
}

/// By sender and receiver, something about each message in their order.
struct Mail {
    /// Its scratch chunk.
    chunks: HashMap<(usize, usize), VecDeque<usize>>,
    /// Whether it is the first that its sender's round has for the receiver, and so needs a wait.
    opens_round: HashMap<(usize, usize), VecDeque<bool>>,
}

impl Mail {
    /// A rank's messages come after its partial results in scratch memory.
    fn new(plans: &[Plan]) -> Mail {
        let mut mail = Mail { chunks: HashMap::new(), opens_round: HashMap::new() };
        for (rank, plan) in plans.iter().enumerate() {
            for (chunk, (peer, _)) in (partial_chunks(plan)..).zip(plan.rounds.iter().flat_map(Round::receives)) {
                mail.chunks.entry((peer, rank)).or_default().push_back(chunk);
            }
            for round in &plan.rounds {
                let mut seen = BTreeSet::new();
                for send in &round.sends {
                    mail.opens_round.entry((rank, send.peer)).or_default().push_back(seen.insert(send.peer));
                }
            }
        }
        mail
    }
}

/// The block that talks to a peer, the type of channel, and the id there of both the channel and the peer's scratch.
type ChannelRoute = (usize, usize, u32);

struct JsonWriter<'a> {
    mail: &'a mut Mail,
    gpu: JsonGpu,
    routes: BTreeMap<usize, ChannelRoute>,
    next_message: u32,
    /// The block that gets the next fold.
    turn: usize,
}

fn local(letter: &str, index: u32) -> JsonBuffer {
    JsonBuffer { r#type: Some(letter.into()), index, size: 1, ..JsonBuffer::default() }
}

fn buffer(Span { buffer, start, .. }: Span) -> JsonBuffer {
    local(["i", "o", "s"][buffer as usize], start as u32)
}

fn named(name: &str) -> JsonOperation {
    JsonOperation { name: name.into(), ..JsonOperation::default() }
}

fn on_channels(name: &str, channel_type: usize, channel_ids: Vec<u32>) -> JsonOperation {
    JsonOperation { channel_type: Some(CHANNEL_TYPES[channel_type].name().into()), channel_ids, ..named(name) }
}

impl<'a> JsonWriter<'a> {
    fn new(
        collective: Collective,
        rank: usize,
        plan: &Plan,
        layout: &Layout,
        peers_in_block: usize,
        mail: &'a mut Mail,
    ) -> JsonWriter<'a> {
        let talks_to = |&peer: &usize| [(rank, peer), (peer, rank)].iter().any(|pair| mail.chunks.contains_key(pair));
        let peers: Vec<usize> = (0..layout.ranks()).filter(talks_to).collect();
        let names = CHANNEL_TYPES.map(|each| each.name().to_string());
        let block = |id| ThreadBlock {
            id: id as u32,
            channels: names.clone().map(|channel_type| ChannelIds { channel_type, channel_ids: Vec::new() }).into(),
            remote_buffer_refs: Vec::from(
                names.clone().map(|name| RemoteBufferIds { access_channel_type: name, remote_buffer_ids: Vec::new() }),
            ),
            ops: Vec::new(),
        };
        let channels = |channel_type| JsonChannels {
            channel_type,
            connected_to: Vec::new(),
            buffer_type: None,
            rank_groups: Vec::new(),
        };
        let next_message = partial_chunks(plan) as u32;
        let [input_chunks, output_chunks] = collective.blocks(rank, layout.ranks()).map(|n| (n * plan.cuts) as u32);
        let mut gpu = JsonGpu {
            id: rank as u32,
            input_chunks,
            output_chunks,
            scratch_chunks: next_message + plan.rounds.iter().flat_map(Round::receives).count() as u32,
            channels: names.clone().map(channels).into(),
            remote_buffers: Vec::new(),
            semaphores: Vec::new(),
            threadblocks: (0..peers.len().div_ceil(peers_in_block).max(1)).map(block).collect(),
        };
        let mut routes = BTreeMap::new();
        for (number, &peer) in peers.iter().enumerate() {
            let channel_type = usize::from(layout.node_of(peer) != layout.node_of(rank));
            let block = &mut gpu.threadblocks[number / peers_in_block];
            let ids = &mut block.channels[channel_type].channel_ids;
            routes.insert(peer, (block.id as usize, channel_type, ids.len() as u32));
            ids.push(gpu.channels[channel_type].connected_to.len() as u32);
            gpu.channels[channel_type].connected_to.push(peer as u32);
            block.remote_buffer_refs[channel_type].remote_buffer_ids.push(number as u32);
            let access_channel_types = vec![names[channel_type].clone()];
            gpu.remote_buffers.push(RemoteBuffer { rank: peer as u32, r#type: "s".into(), access_channel_types });
        }
        JsonWriter { mail, gpu, routes, next_message, turn: 0 }
    }

    fn write(mut self, plan: &Plan) -> JsonGpu {
        // A peer that answers has left the last call, and no longer reads its scratch memory.
        let peers: Vec<usize> = self.routes.keys().copied().collect();
        self.tell("signal", &peers);
        self.tell("wait", &peers);
        for round in &plan.rounds {
            self.join();
            self.send(round);
            self.receive(round);
            self.fold(&round.folds);
        }
        self.gpu.channels.retain(|list| !list.connected_to.is_empty());
        for block in &mut self.gpu.threadblocks {
            block.channels.retain(|list| !list.channel_ids.is_empty());
            block.remote_buffer_refs.retain(|list| !list.remote_buffer_ids.is_empty());
        }
        self.gpu
    }

    fn join(&mut self) {
        let blocks = self.gpu.threadblocks.len() as u32;
        for block in &mut self.gpu.threadblocks {
            let barrier = || JsonOperation { barrier_id: Some(0), num_threadblocks: Some(blocks), ..named("barrier") };
            block.ops.push(if blocks > 1 { barrier() } else { named("nop") });
        }
    }

    /// Adds an operation on the channels to some peers, none of which may be there twice.
    fn tell(&mut self, name: &str, peers: &[usize]) {
        let mut groups = BTreeMap::<_, Vec<u32>>::new();
        for (block, channel_type, id) in peers.iter().map(|peer| self.routes[peer]) {
            groups.entry((block, channel_type)).or_default().push(id);
        }
        for ((block, channel_type), ids) in groups {
            self.gpu.threadblocks[block].ops.push(on_channels(name, channel_type, ids));
        }
    }

    fn send(&mut self, round: &Round) {
        // MSCCL++ takes the kind of buffer for all sources of a put from the first.
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for send in &round.sends {
            let (block, channel_type, id) = self.routes[&send.peer];
            let chunks = self.mail.chunks.get_mut(&(self.gpu.id as usize, send.peer));
            let index = chunks.and_then(VecDeque::pop_front).expect("every message is received") as u32;
            let to = JsonBuffer { buffer_id: Some(id), index, size: 1, ..JsonBuffer::default() };
            groups.entry((block, channel_type, send.from.buffer as usize)).or_default().push((buffer(send.from), to));
        }
        for ((block, channel_type, _), pairs) in groups {
            for pairs in pairs.chunks(MAX_CHANNELS_IN_OPERATION) {
                let (src_buff, dst_buff): (Vec<_>, Vec<_>) = pairs.iter().cloned().unzip();
                let is_port = CHANNEL_TYPES[channel_type] == ChannelType::Port;
                let ids = dst_buff.iter().filter_map(|to| to.buffer_id).filter(|_| is_port).collect();
                let put = JsonOperation { src_buff, dst_buff, ..on_channels("put", channel_type, ids) };
                self.gpu.threadblocks[block].ops.push(put);
            }
        }
        let mut peers = Vec::from_iter(round.sends.iter().map(|send| send.peer).collect::<BTreeSet<_>>());
        let blocks: BTreeSet<usize> = peers.iter().map(|peer| self.routes[peer].0).collect();
        blocks.into_iter().for_each(|block| self.gpu.threadblocks[block].ops.push(named("nop")));
        self.tell("signal", &peers);
        // A fold or the caller may overwrite what a port has yet to read.
        peers.retain(|peer| CHANNEL_TYPES[self.routes[peer].1] == ChannelType::Port);
        self.tell("flush", &peers);
    }

    fn receive(&mut self, round: &Round) {
        let mut waits = BTreeMap::<usize, usize>::new();
        for (peer, _) in round.receives() {
            let opens_round =
                self.mail.opens_round.get_mut(&(peer, self.gpu.id as usize)).and_then(VecDeque::pop_front);
            *waits.entry(peer).or_default() += usize::from(opens_round.expect("every message is sent"));
        }
        for done in 0..waits.values().copied().max().unwrap_or(0) {
            let peers: Vec<usize> = waits.iter().filter(|&(_, &all)| all > done).map(|(&peer, _)| peer).collect();
            self.tell("wait", &peers);
        }
    }

    /// A sum of more sources than an operation holds grows in scratch memory, in several stages.
    fn fold(&mut self, folds: &[Fold]) {
        let mut open: Vec<(Vec<JsonBuffer>, JsonBuffer)> = Vec::new();
        for fold in folds {
            let source = |source: &Source| match *source {
                Source::Local(span) => buffer(span),
                Source::Peer(_) => {
                    self.next_message += 1;
                    local("s", self.next_message - 1)
                }
            };
            open.push((fold.sources.iter().map(source).collect(), buffer(fold.into)));
        }
        while !open.is_empty() {
            self.join();
            for (mut src_buff, mut into) in std::mem::take(&mut open) {
                if src_buff.len() > MAX_OPERANDS {
                    let total = local("s", self.gpu.scratch_chunks);
                    self.gpu.scratch_chunks += 1;
                    let rest = [vec![total.clone()], src_buff.split_off(MAX_OPERANDS)].concat();
                    open.push((rest, std::mem::replace(&mut into, total)));
                }
                let reduce_op = (src_buff.len() > 1).then(|| "sum".into());
                let name = if reduce_op.is_some() { "re" } else { "copy" };
                self.turn = (self.turn + 1) % self.gpu.threadblocks.len();
                let operation = JsonOperation { src_buff, dst_buff: vec![into], reduce_op, ..named(name) };
                self.gpu.threadblocks[self.turn].ops.push(operation);
            }
        }
    }
}
