//! What each operation means, as the actions of a step.

use super::document::{BlockGroup, Iterations, JsonBuffer, JsonOperation};
use super::scope::{BlockScope, ChannelType};
use crate::formats::fields::{Parsed, one_of};
use crate::ir::{Action, Area, Barrier, BlockShare, Counter, CounterUse, Encoding, Operand, Pipeline, Step, Transfer};

#[derive(Clone, Copy, PartialEq, Eq)]
enum OperandLocation {
    Local,
    Remote,
    Switch,
}

type OperandRole = (OperandLocation, Encoding);

const LOCAL: OperandRole = (OperandLocation::Local, Encoding::Plain);
const REMOTE: OperandRole = (OperandLocation::Remote, Encoding::Plain);
const SWITCH: OperandRole = (OperandLocation::Switch, Encoding::Plain);
const LOCAL_PACKETS: OperandRole = (OperandLocation::Local, Encoding::Packets);
const REMOTE_PACKETS: OperandRole = (OperandLocation::Remote, Encoding::Packets);
const SWITCH_PACKETS: OperandRole = (OperandLocation::Switch, Encoding::Packets);

/// The operands that one side of an operation must have, and the role of any that may follow.
type OperandRule<'a> = (&'a [OperandRole], Option<OperandRole>);

#[derive(Clone, Copy)]
enum Meaning {
    /// Copies source k to destination k.
    Pairs(OperandRole, OperandRole),
    /// As `put` on a port, with a signal after each copy.
    PutWithSignal {
        flushes: bool,
    },
    /// Reduces all sources into every destination.
    Reduce(OperandRule<'static>, OperandRule<'static>),
    /// Copies one source to every destination.
    Forward(OperandRole, OperandRule<'static>),
    /// A reduction over a switch group into a local buffer, whose operands have keys of their own.
    LoadReduce,
    Signal {
        is_relaxed: bool,
    },
    Wait {
        is_relaxed: bool,
    },
    Flush,
    Release,
    Acquire,
    Join,
    Barrier,
    Pipeline,
}

const MEANINGS: [(&str, Meaning); 31] = {
    use Meaning::*;
    const WITH_PACKETS: OperandRule = (&[LOCAL], Some(LOCAL_PACKETS));
    [
        ("copy", Pairs(LOCAL, LOCAL)),
        ("put", Pairs(LOCAL, REMOTE)),
        ("pws", PutWithSignal { flushes: false }),
        ("pwsf", PutWithSignal { flushes: true }),
        ("get", Pairs(REMOTE, LOCAL)),
        ("re", Reduce((&[LOCAL], Some(LOCAL)), (&[LOCAL], None))),
        ("res", Reduce((&[LOCAL], Some(LOCAL)), (&[LOCAL], Some(REMOTE)))),
        ("rre", Reduce((&[LOCAL], Some(REMOTE)), (&[LOCAL], None))),
        ("rres", Reduce((&[LOCAL], Some(REMOTE)), (&[LOCAL], Some(REMOTE)))),
        ("cpkt", Pairs(LOCAL, LOCAL_PACKETS)),
        ("upkt", Pairs(LOCAL_PACKETS, LOCAL)),
        ("ppkt", Pairs(LOCAL, REMOTE_PACKETS)),
        ("rppkt", Forward(LOCAL_PACKETS, (&[REMOTE_PACKETS], Some(REMOTE_PACKETS)))),
        ("repkt", Reduce(WITH_PACKETS, (&[LOCAL], None))),
        ("respkt", Reduce(WITH_PACKETS, (&[LOCAL], Some(REMOTE_PACKETS)))),
        ("recpkt", Reduce(WITH_PACKETS, (&[LOCAL, LOCAL_PACKETS], None))),
        ("recspkt", Reduce(WITH_PACKETS, (&[LOCAL, LOCAL_PACKETS], Some(REMOTE_PACKETS)))),
        ("glre", LoadReduce),
        ("glres", Reduce((&[SWITCH], None), (&[SWITCH], None))),
        ("gstore", Forward(LOCAL, (&[SWITCH], None))),
        ("gstorepkt", Forward(LOCAL_PACKETS, (&[SWITCH_PACKETS], None))),
        ("signal", Signal { is_relaxed: false }),
        ("wait", Wait { is_relaxed: false }),
        ("rlxsignal", Signal { is_relaxed: true }),
        ("rlxwait", Wait { is_relaxed: true }),
        ("flush", Flush),
        ("sem_release", Release),
        ("sem_acquire", Acquire),
        ("nop", Join),
        ("barrier", Barrier),
        ("pipeline", Pipeline),
    ]
};

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    MEANINGS.iter().map(|(name, _)| *name)
}

/// A pipeline's step is only its head.
pub fn step(operation: &JsonOperation, scope: &BlockScope) -> Parsed<Step> {
    let meaning = one_of("name", &operation.name, &MEANINGS)?;
    let (name, _) = MEANINGS.into_iter().find(|(name, _)| *name == operation.name.trim()).expect("it has a meaning");
    let actions = OperationReader { operation, scope }.actions(meaning)?;
    Ok(Step { name, actions, awaits: None, is_awaited: false })
}

struct OperationReader<'a> {
    operation: &'a JsonOperation,
    scope: &'a BlockScope<'a>,
}

fn required<T>(key: &str, value: Option<T>) -> Parsed<T> {
    value.ok_or_else(|| format!("it lacks {key}"))
}

/// Thread k uses the k-th counter.
fn by_thread(key: &str, ids: &[u32], counter: impl Fn(u32) -> Parsed<Counter>) -> Parsed<Vec<CounterUse>> {
    required(key, ids.first())?;
    let of_thread = |(thread, &id)| Ok(CounterUse { counter: counter(id)?, thread, is_relaxed: false });
    ids.iter().enumerate().map(of_thread).collect()
}

impl OperationReader<'_> {
    fn actions(&self, meaning: Meaning) -> Parsed<Vec<Action>> {
        let operation = self.operation;
        let semaphores = || by_thread("semaphore_ids", &operation.semaphore_ids, |id| self.scope.semaphore(id));
        Ok(match meaning {
            Meaning::Pairs(source, destination) => self.pairs(source, destination)?,
            Meaning::PutWithSignal { flushes } => {
                let ports = self.ports()?;
                let mut actions = self.pairs(LOCAL, REMOTE)?;
                actions.extend(ports.iter().copied().map(Action::Signal));
                actions.extend(ports.into_iter().filter(|_| flushes).map(Action::Flush));
                actions
            }
            Meaning::Reduce(sources, destinations) => {
                let mut transfer =
                    self.transfer((&operation.src_buff, sources), (&operation.dst_buff, destinations))?;
                // The packets are summed first.
                let plain_sources = usize::from(sources.1 == Some(LOCAL_PACKETS));
                transfer.sources.rotate_left(plain_sources);
                vec![self.by_threads(transfer)?]
            }
            Meaning::Forward(source, destinations) => self.forward(source, destinations)?,
            Meaning::LoadReduce => {
                let destination = required("dst_chunk", operation.dst_chunk.as_deref())?;
                let source = JsonBuffer {
                    switch_channel_id: Some(*required("channel_ids", operation.channel_ids.first())?),
                    index: required("buffer_offset", operation.buffer_offset)?,
                    size: destination.size,
                    ..JsonBuffer::default()
                };
                vec![Action::Transfer(self.pair((&source, SWITCH), (destination, LOCAL))?)]
            }
            Meaning::Signal { is_relaxed } => {
                self.channels()?.into_iter().map(|its| Action::Signal(CounterUse { is_relaxed, ..its })).collect()
            }
            Meaning::Wait { is_relaxed } => {
                let wait = |CounterUse { counter: own, thread, .. }| {
                    let counter = Counter { from: own.to, to: own.from, ..own };
                    Action::Wait(CounterUse { counter, thread, is_relaxed })
                };
                self.channels()?.into_iter().map(wait).collect()
            }
            Meaning::Flush => self.ports()?.into_iter().map(Action::Flush).collect(),
            Meaning::Release => semaphores()?.into_iter().map(Action::Signal).collect(),
            Meaning::Acquire => semaphores()?.into_iter().map(Action::Wait).collect(),
            Meaning::Join => vec![Action::Join],
            Meaning::Barrier => {
                let id = required("barrier_id", operation.barrier_id)? as usize;
                let barrier =
                    Barrier { id, blocks: required("num_threadblocks", operation.num_threadblocks)? as usize };
                vec![Action::Join, Action::Arrive(barrier), Action::Leave(barrier)]
            }
            Meaning::Pipeline => {
                let Iterations { unit_size, num_chunks } = required("iter_context", operation.iter_context)?;
                if unit_size == 0 || num_chunks == 0 {
                    return Err("its unit_size and num_chunks must be at least 1".into());
                }
                let steps = operation.ops.len();
                vec![Action::Pipeline(Pipeline { steps, window_bytes: unit_size.into(), chunks: num_chunks.into() })]
            }
        })
    }

    fn channel_type(&self) -> Parsed<ChannelType> {
        ChannelType::named(required("channel_type", self.operation.channel_type.as_deref())?)
    }

    fn channels(&self) -> Parsed<Vec<CounterUse>> {
        let channel_type = self.channel_type()?;
        by_thread("channel_ids", &self.operation.channel_ids, |id| self.scope.channel(channel_type, id))
    }

    fn ports(&self) -> Parsed<Vec<CounterUse>> {
        match self.channel_type()? {
            ChannelType::Port => self.channels(),
            other => Err(format!("it needs port channels, not {} channels", other.name())),
        }
    }

    /// The port for each destination, if ports do the copies.
    fn ports_to(&self, destination: OperandRole) -> Parsed<Option<Vec<CounterUse>>> {
        if destination.0 != OperandLocation::Remote || self.channel_type()? != ChannelType::Port {
            return Ok(None);
        }
        let ports = self.ports()?;
        let destinations = self.operation.dst_buff.len();
        if ports.len() != destinations {
            return Err(format!("it has {} channel_ids for {destinations} destinations", ports.len()));
        }
        Ok(Some(ports))
    }

    fn pairs(&self, mut source: OperandRole, destination: OperandRole) -> Parsed<Vec<Action>> {
        let JsonOperation { src_buff, dst_buff, .. } = self.operation;
        if src_buff.len() != dst_buff.len() || src_buff.is_empty() {
            return Err(format!(
                "it needs pairs, but has {} sources and {} destinations",
                src_buff.len(),
                dst_buff.len()
            ));
        }
        let ports = self.ports_to(destination)?;
        // A port copies bytes as they are.
        if ports.is_some() && destination == REMOTE_PACKETS {
            source.1 = Encoding::UnpolledPackets;
        }
        let copy = |(k, (from, to)): (usize, _)| {
            let transfer = self.pair((from, source), (to, destination))?;
            match &ports {
                Some(ports) => by_port(transfer, ports[k]),
                None => self.by_threads(transfer),
            }
        };
        src_buff.iter().zip(dst_buff).enumerate().map(copy).collect()
    }

    fn forward(&self, source: OperandRole, destinations: OperandRule) -> Parsed<Vec<Action>> {
        let JsonOperation { src_buff, dst_buff, .. } = self.operation;
        let transfer = self.transfer((src_buff, (&[source], None)), (dst_buff, destinations))?;
        let Some(ports) = self.ports_to(destinations.0[0])? else { return Ok(vec![self.by_threads(transfer)?]) };
        // The block polls all packets before it asks for the first copy.
        let poll = Transfer { destinations: Vec::new(), ..transfer.clone() };
        let copy = |(&to, port)| by_port(Transfer { destinations: vec![to], ..poll.clone() }, port);
        let copies = transfer.destinations.iter().zip(ports).map(copy);
        std::iter::once(Ok(Action::Transfer(poll.clone()))).chain(copies).collect()
    }

    fn by_threads(&self, transfer: Transfer) -> Parsed<Action> {
        if transfer.operands().any(|operand| operand.peer.is_some()) && self.channel_type() == Ok(ChannelType::Port) {
            return Err("it needs memory channels, because a port can only copy to a peer".into());
        }
        Ok(Action::Transfer(transfer))
    }

    fn pair(
        &self,
        (from, source): (&JsonBuffer, OperandRole),
        (to, destination): (&JsonBuffer, OperandRole),
    ) -> Parsed<Transfer> {
        let [from, to] = [from, to].map(std::slice::from_ref);
        self.transfer((from, (&[source], None)), (to, (&[destination], None)))
    }

    fn transfer(
        &self,
        (from, sources): (&[JsonBuffer], OperandRule),
        (to, destinations): (&[JsonBuffer], OperandRule),
    ) -> Parsed<Transfer> {
        let sources = self.side("src_buff", from, sources)?;
        let destinations = self.side("dst_buff", to, destinations)?;
        let count = from[0].size;
        if count == 0 {
            return Err("it has an operand of size 0".into());
        } else if let Some(other) = from.iter().chain(to).find(|buffer| buffer.size != count) {
            return Err(format!("its operands have the sizes {count} and {}, which must be equal", other.size));
        }
        let slice = match self.operation.tbg_info {
            None => BlockShare::WHOLE,
            Some(BlockGroup { tb_id, tbg_size }) if tb_id < tbg_size => BlockShare { index: tb_id, of: tbg_size },
            Some(BlockGroup { tb_id, tbg_size }) => {
                return Err(format!("its tb_id is {tb_id}, but must be below its tbg_size of {tbg_size}"));
            }
        };
        let keeps_to_window = !self.operation.name.contains("pkt");
        Ok(Transfer { slice, keeps_to_window, ..Transfer::new(sources, destinations, count as usize) })
    }

    fn side(&self, key: &str, buffers: &[JsonBuffer], (first, rest): OperandRule) -> Parsed<Vec<Operand>> {
        if buffers.len() < first.len() || buffers.len() > first.len() && rest.is_none() {
            let or_more = if rest.is_some() { " or more" } else { "" };
            return Err(format!("its {key} has {} entries, but needs {}{or_more}", buffers.len(), first.len()));
        }
        let roles = first.iter().copied().chain(rest.into_iter().cycle());
        let mut operands = Vec::new();
        for (buffer, (location, encoding)) in buffers.iter().zip(roles) {
            let operand = |rank: usize, area: Area| Operand {
                peer: (rank != self.scope.rank.rank).then_some(rank),
                place: area.at(buffer.index as usize),
                encoding,
            };
            match (location, buffer.r#type.as_deref(), buffer.buffer_id, buffer.switch_channel_id) {
                (OperandLocation::Local, Some(letter), None, None) => {
                    operands.push(operand(self.scope.rank.rank, one_of("type", letter, &Area::NAMES)?));
                }
                (OperandLocation::Remote, None, Some(id), None) => {
                    let (rank, area) = self.scope.remote_buffer(self.channel_type()?, id)?;
                    operands.push(operand(rank, area));
                }
                (OperandLocation::Switch, None, None, Some(id)) => {
                    let group = self.scope.switch_group(id)?;
                    operands.extend(group.members.iter().map(|&rank| operand(rank, group.area)));
                }
                _ => {
                    let wanted = ["type", "buffer_id", "switch_channel_id"][location as usize];
                    return Err(format!("an entry of its {key} must name its buffer by {wanted} alone"));
                }
            }
        }
        Ok(operands)
    }
}

fn by_port(transfer: Transfer, port: CounterUse) -> Parsed<Action> {
    let Counter { from, to, .. } = port.counter;
    match transfer.destinations[0].peer.unwrap_or(from) {
        owner if owner == to => Ok(Action::Transfer(Transfer { port: Some(port), ..transfer })),
        owner => Err(format!("it copies to a buffer of rank {owner} through a port to rank {to}")),
    }
}
