//! Turns a connection's bytes into requests. Requests carry no total length and may be split anywhere.

use bytes::{Buf, BytesMut};
use rsrun_sys::c10d;

use super::{Key, Violation};

// The first three are PyTorch's own limits.
const MAX_KEY_BYTES: usize = 8192;
const MAX_VALUE_BYTES: usize = 8 << 20;
const MAX_LIST_LENGTH: usize = 131_072;
const MAX_LIST_BYTES: usize = 1 << 30;

const TLS_HANDSHAKE: u8 = 0x16;
const READ_SIZE: usize = 2048;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Set(Key, Vec<u8>),
    CompareSet { key: Key, expected: Vec<u8>, desired: Vec<u8> },
    Get(Key),
    Add(Key, i64),
    Check(Vec<Key>),
    Wait(Vec<Key>),
    CountKeys,
    Delete(Key),
    Append(Key, Vec<u8>),
    MultiGet(Vec<Key>),
    MultiSet(Vec<(Key, Vec<u8>)>),
    CancelWait,
    Ping([u8; 4]),
    QueuePush(Key, Vec<u8>),
    QueuePop(Key),
    QueueLength(Key),
    ListKeys,
    Barrier(Key, i64),
}

#[derive(Clone, Copy)]
enum Dialect {
    /// No greeting, twelve operations, each numbered one lower.
    Torch21,
    Current,
}

/// A request whose list is still arriving. Items are taken as they come, so that a long list is read once.
struct OpenList {
    request: Request,
    missing: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct Decoder {
    input: BytesMut,
    dialect: Option<Dialect>,
    list: Option<OpenList>,
}

impl Decoder {
    /// Where to append received bytes. It grows with what has arrived, never with what a length field promises.
    pub fn input(&mut self) -> &mut BytesMut {
        if self.input.is_empty() && self.input.try_reclaim(64 * READ_SIZE) {
            // An idle connection does not keep the room that a large value needed.
            self.input = BytesMut::new();
        }
        // Most requests are short, and fresh memory for each of many clients costs a page fault.
        self.input.reserve(if self.input.is_empty() { READ_SIZE / 8 } else { READ_SIZE / 2 });
        &mut self.input
    }

    /// The next complete request, if there is one.
    pub fn next_request(&mut self) -> Result<Option<Request>, Violation> {
        if self.input.is_empty() {
            return Ok(None);
        }
        match self.decode() {
            Ok(request) => Ok(Some(request)),
            Err(DecodeError::Incomplete) => Ok(None),
            Err(DecodeError::Invalid(violation)) => Err(violation),
        }
    }

    fn decode(&mut self) -> Result<Request, DecodeError> {
        let mut list = match self.list.take() {
            Some(list) => list,
            None => {
                let dialect = self.dialect()?;
                let (request, missing) = self.consume(|fields| fields.head(dialect))?;
                OpenList { request, missing, bytes: 0 }
            }
        };
        while list.missing > 0 {
            let before = self.input.len();
            if let Err(stop) = self.consume(|fields| fields.item(&mut list.request)) {
                self.list = Some(list);
                return Err(stop);
            }
            list.missing -= 1;
            list.bytes += before - self.input.len();
            within("a request size", list.bytes as u64, MAX_LIST_BYTES)?;
        }
        Ok(list.request)
    }

    fn dialect(&mut self) -> Result<Dialect, DecodeError> {
        if let Some(dialect) = self.dialect {
            return Ok(dialect);
        }
        let dialect = if self.input.starts_with(&c10d::VALIDATE) {
            self.input.advance(c10d::VALIDATE.len());
            Dialect::Current
        } else if c10d::VALIDATE.starts_with(&self.input) {
            return Err(DecodeError::Incomplete);
        } else if self.input[0] == TLS_HANDSHAKE {
            return Err(DecodeError::Invalid(Violation::Tls));
        } else {
            Dialect::Torch21
        };
        Ok(*self.dialect.insert(dialect))
    }

    /// Runs `read` on the input, and drops what it read only if it succeeds.
    fn consume<T>(&mut self, read: impl FnOnce(&mut Fields) -> Result<T, DecodeError>) -> Result<T, DecodeError> {
        let mut fields = Fields(&self.input);
        let value = read(&mut fields)?;
        let used = self.input.len() - fields.0.len();
        self.input.advance(used);
        Ok(value)
    }
}

enum DecodeError {
    Incomplete,
    Invalid(Violation),
}

fn within(what: &'static str, size: u64, limit: usize) -> Result<usize, DecodeError> {
    if size > limit as u64 {
        Err(DecodeError::Invalid(Violation::TooLarge { what, size, limit }))
    } else {
        Ok(size as usize)
    }
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// A request without its list items, and how many of those follow.
    fn head(&mut self, dialect: Dialect) -> Result<(Request, usize), DecodeError> {
        let [code] = self.array()?;
        let unknown = DecodeError::Invalid(Violation::UnknownOperation(code));
        let operation = match dialect {
            Dialect::Current => code,
            Dialect::Torch21 if code < c10d::CANCEL_WAIT => code + 1,
            Dialect::Torch21 => return Err(unknown),
        };
        let request = match operation {
            c10d::SET => Request::Set(self.key()?, self.value()?.into()),
            c10d::COMPARE_SET => {
                // Copy only once all has arrived: this runs again for every read.
                let key = self.key()?;
                let expected = self.value()?;
                let desired = self.value()?;
                Request::CompareSet { key, expected: expected.into(), desired: desired.into() }
            }
            c10d::GET => Request::Get(self.key()?),
            c10d::ADD => Request::Add(self.key()?, i64::from_ne_bytes(self.array()?)),
            c10d::CHECK => return Ok((Request::Check(Vec::new()), self.list_length()?)),
            c10d::WAIT => return Ok((Request::Wait(Vec::new()), self.list_length()?)),
            c10d::COUNT_KEYS => Request::CountKeys,
            c10d::DELETE => Request::Delete(self.key()?),
            c10d::APPEND => Request::Append(self.key()?, self.value()?.into()),
            c10d::MULTI_GET => return Ok((Request::MultiGet(Vec::new()), self.list_length()?)),
            c10d::MULTI_SET => return Ok((Request::MultiSet(Vec::new()), self.list_length()?)),
            c10d::CANCEL_WAIT => Request::CancelWait,
            c10d::PING => Request::Ping(self.array()?),
            c10d::QUEUE_PUSH => Request::QueuePush(self.key()?, self.value()?.into()),
            c10d::QUEUE_POP => Request::QueuePop(self.key()?),
            c10d::QUEUE_LENGTH => Request::QueueLength(self.key()?),
            c10d::LIST_KEYS => Request::ListKeys,
            c10d::BARRIER => Request::Barrier(self.key()?, i64::from_ne_bytes(self.array()?)),
            _ => return Err(unknown),
        };
        Ok((request, 0))
    }

    fn item(&mut self, request: &mut Request) -> Result<(), DecodeError> {
        match request {
            Request::Check(keys) | Request::Wait(keys) | Request::MultiGet(keys) => keys.push(self.key()?),
            Request::MultiSet(pairs) => pairs.push((self.key()?, self.value()?.into())),
            _ => unreachable!("only requests with a list have items"),
        }
        Ok(())
    }

    fn key(&mut self) -> Result<Key, DecodeError> {
        self.sized("a key size", MAX_KEY_BYTES).map(Key::from)
    }

    fn value(&mut self) -> Result<&'a [u8], DecodeError> {
        self.sized("a value size", MAX_VALUE_BYTES)
    }

    fn list_length(&mut self) -> Result<usize, DecodeError> {
        within("a list length", u64::from_ne_bytes(self.array()?), MAX_LIST_LENGTH)
    }

    fn sized(&mut self, what: &'static str, limit: usize) -> Result<&'a [u8], DecodeError> {
        let size = within(what, u64::from_ne_bytes(self.array()?), limit)?;
        self.0.split_off(..size).ok_or(DecodeError::Incomplete)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (array, rest) = self.0.split_first_chunk().ok_or(DecodeError::Incomplete)?;
        self.0 = rest;
        Ok(*array)
    }
}
