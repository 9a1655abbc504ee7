//! The first bytes of requests to PyTorch's store, for our server and our client.

/// What a client sends first.
pub const VALIDATE: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];

pub const SET: u8 = 1;
pub const COMPARE_SET: u8 = 2;
pub const GET: u8 = 3;
pub const ADD: u8 = 4;
pub const CHECK: u8 = 5;
pub const WAIT: u8 = 6;
pub const COUNT_KEYS: u8 = 7;
pub const DELETE: u8 = 8;
pub const APPEND: u8 = 9;
pub const MULTI_GET: u8 = 10;
pub const MULTI_SET: u8 = 11;
pub const CANCEL_WAIT: u8 = 12;
pub const PING: u8 = 13;
pub const QUEUE_PUSH: u8 = 14;
pub const QUEUE_POP: u8 = 15;
pub const QUEUE_LENGTH: u8 = 16;
pub const LIST_KEYS: u8 = 17;
pub const BARRIER: u8 = 18;
