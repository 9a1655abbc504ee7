/// `ncclComm_t`, of either library.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommHandle(pub usize);

impl CommHandle {
    pub const NULL: CommHandle = CommHandle(0);
}
