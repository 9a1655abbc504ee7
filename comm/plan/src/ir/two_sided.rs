//! The steps of programs that exchange messages, as MSCCL's files and the built-in algorithms do.

use super::step::{Action, ChunkRef, Operand, Step, Transfer};

#[derive(Debug, Clone, Copy)]
pub(crate) struct TwoSidedStep {
    pub kind: StepKind,
    /// Each is there if the kind uses it.
    pub source: Option<ChunkRef>,
    pub destination: Option<ChunkRef>,
    pub count: usize,
    pub awaits: Option<(usize, usize)>,
    pub is_awaited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum StepKind {
    Send,
    Receive,
    ReceiveCopySend,
    ReceiveReduceCopy,
    ReceiveReduceSend,
    ReceiveReduceCopySend,
    Copy,
    Reduce,
    Wait,
}

impl StepKind {
    pub(crate) const NAMES: [(&str, StepKind); 9] = [
        ("s", StepKind::Send),
        ("r", StepKind::Receive),
        ("rcs", StepKind::ReceiveCopySend),
        ("rrc", StepKind::ReceiveReduceCopy),
        ("rrs", StepKind::ReceiveReduceSend),
        ("rrcs", StepKind::ReceiveReduceCopySend),
        ("cpy", StepKind::Copy),
        ("re", StepKind::Reduce),
        ("nop", StepKind::Wait),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }

    pub(crate) fn sends(self) -> bool {
        matches!(self, Self::Send | Self::ReceiveCopySend | Self::ReceiveReduceSend | Self::ReceiveReduceCopySend)
    }

    pub(crate) fn receives(self) -> bool {
        !matches!(self, Self::Send | Self::Copy | Self::Reduce | Self::Wait)
    }

    pub(crate) fn reads(self) -> bool {
        !matches!(self, Self::Receive | Self::ReceiveCopySend | Self::Wait)
    }

    pub(crate) fn writes(self) -> bool {
        !matches!(self, Self::Send | Self::ReceiveReduceSend | Self::Wait)
    }
}

impl From<TwoSidedStep> for Step {
    fn from(TwoSidedStep { kind, source, destination, count, awaits, is_awaited }: TwoSidedStep) -> Step {
        let total = destination.filter(|_| kind == StepKind::Reduce);
        let transfer = Transfer {
            receives: kind.receives(),
            sends: kind.sends(),
            ..Transfer::new(
                total.into_iter().chain(source).map(Operand::local).collect(),
                destination.into_iter().map(Operand::local).collect(),
                count,
            )
        };
        let actions = if kind == StepKind::Wait { Vec::new() } else { vec![Action::Transfer(transfer)] };
        Step { name: kind.name(), actions, awaits, is_awaited }
    }
}

impl Step {
    /// Its program must be two-sided.
    pub(crate) fn two_sided(&self) -> TwoSidedStep {
        let (_, kind) = *StepKind::NAMES.iter().find(|(name, _)| *name == self.name).expect("it is two-sided");
        let transfer = self.transfers().next();
        TwoSidedStep {
            kind,
            source: transfer.and_then(|transfer| transfer.sources.last()).map(|operand| operand.place),
            destination: transfer.and_then(|transfer| transfer.destinations.last()).map(|operand| operand.place),
            count: transfer.map_or(0, |transfer| transfer.count),
            awaits: self.awaits,
            is_awaited: self.is_awaited,
        }
    }
}
