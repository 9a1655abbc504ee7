//! Values that nobody can guess, from the kernel.

use std::io;

pub fn word() -> io::Result<u64> {
    getrandom::u64().map_err(io::Error::other)
}

pub fn secret() -> io::Result<u128> {
    Ok(u128::from(word()?) << 64 | u128::from(word()?))
}

/// A secret as 32 hexadecimal digits.
pub fn id() -> io::Result<String> {
    Ok(format!("{:032x}", secret()?))
}
