//! The threads that carry collectives between nodes. Each takes its part of every slice through a verified plan,
//! together with the worker of the same number on every other node.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::Thread;
use std::time::Duration;

use super::slicing::Cluster;
use super::slots::{Offset, SLOTS, SharedSlots, SlotHalf};
use crate::cuda::parameters::{SPARE_BIT, call_with, group_with};
use crate::host::{Collectives, Label};
use crate::tracer::Tracer;
use crate::transport::Connections;
use crate::wait::{Backoff, TICK_MILLISECONDS, WaitLimits};
use crate::{Call, Collective, ErrorKind, Result, background};

/// In a posted signature: the workers only compare it, as they do that of a group.
pub const ONLY_COMPARE: u64 = SPARE_BIT;
/// Nothing wakes a thread when a kernel posts a slot. It sleeps for a tenth of its wait so far, up to this.
const LONGEST_SLEEP: Duration = Duration::from_micros(200);

/// What the rank has put into streams, which lets an idle worker sleep.
#[derive(Default)]
struct Forecast {
    calls: AtomicU64,
    /// A graph may run at any time.
    has_graph: AtomicBool,
}

/// Those in this process. They end when the connections are aborted.
pub struct Workers(Vec<(usize, Arc<Forecast>, Thread)>);

impl Workers {
    pub fn start(
        cluster: &Arc<Cluster>,
        slots: &Arc<SharedSlots>,
        connections: &Arc<Connections>,
        tracer: &Tracer,
    ) -> Result<Workers> {
        let start = |(thread, number): (usize, usize)| {
            let forecast = Arc::<Forecast>::default();
            let mut worker = NetworkWorker {
                number,
                cluster: cluster.clone(),
                slots: slots.clone(),
                collectives: Collectives::for_worker(
                    connections.clone(),
                    thread as u8,
                    cluster.partners(number),
                    tracer.clone(),
                ),
                limits: connections.limits.clone(),
                forecast: forecast.clone(),
                calls: 0,
            };
            let thread = background::spawn("rsrun-worker", move || worker.run())?;
            Ok((number, forecast, thread.thread().clone()))
        };
        cluster.own_workers().enumerate().map(start).collect::<Result<_>>().map(Workers)
    }

    /// For a call that uses so many.
    pub fn expect(&self, workers: usize, is_captured: bool) {
        for (_, forecast, thread) in self.0.iter().filter(|(number, ..)| *number < workers) {
            forecast.has_graph.fetch_or(is_captured, SeqCst);
            forecast.calls.fetch_add(1, SeqCst);
            thread.unpark();
        }
    }
}

struct NetworkWorker {
    number: usize,
    cluster: Arc<Cluster>,
    slots: Arc<SharedSlots>,
    collectives: Collectives,
    limits: WaitLimits,
    forecast: Arc<Forecast>,
    /// That it has finished.
    calls: u64,
}

impl NetworkWorker {
    fn run(&mut self) {
        let error = loop {
            match self.serve_call() {
                Ok(()) => self.calls += 1,
                Err(error) => break error,
            }
        };
        // The node's other ranks notice an abort by themselves.
        if self.limits.check_not_aborted().is_ok() {
            self.slots.fail(&error);
        }
    }

    fn serve_call(&mut self) -> Result<()> {
        let signature = self.await_slot(0)?;
        if let Some((calls, hash)) = group_with(signature) {
            return self.compare(Label::of_group(calls, hash));
        }
        let call = call_with(signature).ok_or_else(|| ErrorKind::Internal.because("a kernel has posted no call"))?;
        let label = Label::of_slice(&call);
        if signature & ONLY_COMPARE != 0 {
            return self.compare(label);
        }
        let slicing = self.cluster.slicing(&call);
        self.collectives.set_divisor(self.cluster.split_reduction(&call).1);
        for slice in (0..slicing.slices).map(|index| slicing.slice(index)) {
            let slot = slice.index % SLOTS;
            if slice.index > 0 {
                self.await_slot(slot)?;
            }
            let regions = [SlotHalf::Outgoing, SlotHalf::Incoming].map(|half| {
                let region_bytes = self.cluster.rows(call.collective)[half as usize] * slice.part_bytes;
                self.slots.memory.as_ptr() as usize
                    + Offset::half(slot, half, self.cluster.slot_bytes())
                    + self.number * region_bytes
            });
            let (part, bounds) = self.cluster.between_nodes(&call, slice, regions);
            // SAFETY: the regions are within the slot, which the GPUs leave alone until it is finished.
            unsafe { self.collectives.run(&part, label, bounds.as_ref()) }?;
            self.slots.finish(slot, slicing.workers);
        }
        Ok(())
    }

    fn compare(&mut self, label: Label) -> Result<()> {
        // SAFETY: it has no data.
        unsafe { self.collectives.run_untraced(&Call::on_bytes(Collective::AllReduce, 0, 0, 0), label, None) }?;
        self.slots.finish(0, 1);
        Ok(())
    }

    fn await_slot(&self, slot: usize) -> Result<u64> {
        let mut backoff = Backoff::default();
        loop {
            if let Some(signature) = self.slots.take_posted(slot, self.number) {
                return Ok(signature);
            }
            self.limits.check_not_aborted()?;
            if backoff.stay_awake() {
                continue;
            }
            let expected = self.forecast.calls.load(SeqCst);
            if expected > self.calls || self.forecast.has_graph.load(Relaxed) {
                std::thread::park_timeout((backoff.waited() / 10).min(LONGEST_SLEEP));
            } else {
                std::thread::park_timeout(Duration::from_millis(10 * u64::from(TICK_MILLISECONDS)));
            }
            if self.forecast.calls.load(SeqCst) != expected {
                backoff.reset();
            }
        }
    }
}
