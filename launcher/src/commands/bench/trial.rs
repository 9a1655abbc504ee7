//! One collective at one size: its buffers, its timing and its check.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use memmap2::MmapMut;
use rsrun_comm::{Call, Collective, Factor, Group, Operator, Reduction, Stream};

use super::options::{BenchOptions, BenchedCall, ReduceOp};
use super::report::Measurement;
use super::values::Values;

impl BenchedCall {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// How many times the call's count the input and the output hold.
    pub fn blocks(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllReduce | Self::Reduce | Self::Broadcast | Self::Sendrecv => [1, 1],
            Self::AllGather | Self::Gather => [1, ranks],
            Self::ReduceScatter | Self::Scatter => [ranks, 1],
            Self::Alltoall => [ranks, ranks],
        }
    }

    /// What nccl-tests multiply the algorithm's bandwidth by, to get that of one link.
    fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Reduce | Self::Broadcast | Self::Sendrecv => 1.0,
            _ => others,
        }
    }
}

pub struct Trial<'a> {
    pub options: &'a BenchOptions,
    pub group: &'a mut Group,
    /// Twice the largest size: the input's half, and the output's.
    pub memory: &'a mut MmapMut,
    pub values: Values,
    pub count: usize,
}

impl Trial<'_> {
    pub fn bytes(&self) -> usize {
        let [inputs, outputs] = self.options.subject.blocks(self.values.ranks);
        inputs.max(outputs) * self.block_bytes()
    }

    pub fn measure(&mut self, in_place: bool) -> Result<Measurement> {
        let options = self.options;
        let ranks = self.values.ranks;
        // Like nccl-tests, this times a send and receive twice and checks it once: it has no in-place form.
        let checks = if in_place && options.subject == BenchedCall::Sendrecv { 0 } else { options.check };
        let buffers = self.buffers(in_place && options.subject != BenchedCall::Sendrecv);
        let calls = u64::from(options.iters) * u64::from(options.cudagraph.max(1));
        self.fill(&buffers);
        self.repeat(&buffers, options.warmup_iters.into())?;
        self.group.barrier()?;
        let start = Instant::now();
        self.repeat(&buffers, calls)?;
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        let algorithm = self.group.last_algorithm().filter(|_| options.subject != BenchedCall::Sendrecv);
        self.group.all_reduce(&mut seconds, Operator::Average)?;

        let mut wrong = [0];
        for _ in 0..checks {
            self.fill(&buffers);
            self.repeat(&buffers, 1)?;
            wrong[0] += self.count_wrong(&self.memory[buffers[1].clone()]);
        }
        self.group.all_reduce(&mut wrong, Operator::Sum)?;
        let algbw = self.bytes() as f64 / seconds[0] / 1e9;
        let busbw = algbw * options.subject.bus_factor(ranks);
        Ok(Measurement { time: seconds[0] * 1e6, algbw, busbw, wrong: (checks > 0).then_some(wrong[0]), algorithm })
    }

    fn block_bytes(&self) -> usize {
        self.count * self.values.data_type.size()
    }

    /// Where the input and the output are.
    fn buffers(&self, in_place: bool) -> [Range<usize>; 2] {
        let [input, output] = self.options.subject.blocks(self.values.ranks).map(|blocks| blocks * self.block_bytes());
        let within = |bytes| if bytes < self.bytes() { self.group.rank() * bytes } else { 0 };
        let starts = if in_place { [within(input), within(output)] } else { [0, self.memory.len() / 2] };
        [starts[0]..starts[0] + input, starts[1]..starts[1] + output]
    }

    fn fill(&mut self, [input, output]: &[Range<usize>; 2]) {
        self.memory[output.clone()].fill(0);
        let period = self.values.input(self.group.rank(), 0);
        for part in self.memory[input.clone()].chunks_mut(period.len()) {
            part.copy_from_slice(&period[..part.len()]);
        }
    }

    fn repeat(&mut self, [input, output]: &[Range<usize>; 2], calls: u64) -> Result<()> {
        let root = self.options.root;
        let rank = self.group.rank();
        let ranks = self.values.ranks;
        let collective = match self.options.subject {
            BenchedCall::AllReduce => Collective::AllReduce,
            BenchedCall::Reduce => Collective::Reduce { root },
            BenchedCall::Broadcast => Collective::Broadcast { root },
            BenchedCall::AllGather => Collective::AllGather,
            BenchedCall::ReduceScatter => Collective::ReduceScatter,
            BenchedCall::Alltoall => Collective::AllToAll,
            BenchedCall::Gather => Collective::Gather { root },
            BenchedCall::Scatter => Collective::Scatter { root },
            BenchedCall::Sendrecv => {
                let [sent, received] = self.memory.get_disjoint_mut([input.clone(), output.clone()])?;
                let next = (rank + 1) % ranks;
                let previous = (rank + ranks - 1) % ranks;
                return Ok((0..calls).try_for_each(|_| self.group.send_receive(sent, next, received, previous))?);
            }
        };
        let operator = match self.values.operation {
            ReduceOp::Sum | ReduceOp::Mulsum => Operator::Sum,
            ReduceOp::Prod => Operator::Product,
            ReduceOp::Max => Operator::Max,
            ReduceOp::Min => Operator::Min,
            ReduceOp::Avg => Operator::Average,
        };
        let factor = (self.values.operation == ReduceOp::Mulsum).then(|| Factor::Value(self.values.factor(rank)));
        let base = self.memory.as_mut_ptr() as usize;
        let call = Call {
            collective,
            input: base + input.start,
            output: base + output.start,
            count: self.count,
            data_type: self.values.data_type,
            reduction: Reduction { operator, factor },
            stream: Stream::default(),
        };
        // SAFETY: `buffers` has laid both out within the memory, as this collective needs them.
        Ok((0..calls).try_for_each(|_| unsafe { self.group.run(&call) })?)
    }

    fn count_wrong(&self, output: &[u8]) -> u64 {
        let values = self.values;
        let root = self.options.root;
        let rank = self.group.rank();
        let own_block = rank * self.count;
        let expected = |block: usize| match self.options.subject {
            BenchedCall::Reduce | BenchedCall::Gather if rank != root => None,
            BenchedCall::AllReduce | BenchedCall::Reduce => Some(values.reduced(0)),
            BenchedCall::ReduceScatter => Some(values.reduced(own_block)),
            BenchedCall::Broadcast => Some(values.input(root, 0)),
            BenchedCall::Scatter => Some(values.input(root, own_block)),
            BenchedCall::AllGather | BenchedCall::Gather => Some(values.input(block, 0)),
            BenchedCall::Alltoall => Some(values.input(block, own_block)),
            BenchedCall::Sendrecv => Some(values.input((rank + values.ranks - 1) % values.ranks, 0)),
        };
        let blocks = output.chunks(self.block_bytes().max(1)).enumerate();
        blocks.filter_map(|(block, elements)| Some(values.count_wrong(elements, &expected(block)?))).sum()
    }
}
