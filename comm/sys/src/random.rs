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

/// Whether the user means this name. Of one that [`id`] has made, the first 8 digits are enough.
pub fn is_name_of(typed: &str, name: &str) -> bool {
    name == typed || typed.len() >= 8 && name.len() == 32 && name.starts_with(typed)
}
