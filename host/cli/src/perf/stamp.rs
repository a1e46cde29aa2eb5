//! What a message holds, so that the receiver can check it.
//!
//! A timed step rewrites and checks three words: the first, the last and one that wanders. A
//! thorough step covers every byte, and so does any step with a message shorter than a word.

use anyhow::{Result, anyhow};
use bellwire::View;

#[inline(always)]
pub(super) fn pattern(serial: u64, word: usize) -> [u8; 8] {
    (serial + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(word as u64).to_ne_bytes()
}

/// Whether `test` holds for each stamped word of a message that has at least one.
#[inline(always)]
fn all_stamped(serial: u64, words: usize, mut test: impl FnMut(usize) -> bool) -> bool {
    let wandering =
        || (((u64::from_ne_bytes(pattern(serial, 0)) >> 32) * words as u64) >> 32) as usize;
    test(0) && (words == 1 || (test(words - 1) && test(wandering())))
}

#[inline(always)]
pub(super) fn write(message: &mut [u8], serial: u64, thorough: bool) {
    match message.as_chunks_mut().0 {
        words @ [_, ..] if !thorough => {
            all_stamped(serial, words.len(), |word| {
                words[word] = pattern(serial, word);
                true
            });
        }
        _ => write_all(message, serial),
    }
}

#[cold]
fn write_all(message: &mut [u8], serial: u64) {
    for (word, bytes) in message.chunks_mut(8).enumerate() {
        bytes.copy_from_slice(&pattern(serial, word)[..bytes.len()]);
    }
}

#[inline(always)]
pub(super) fn check(message: View<'_>, serial: u64, thorough: bool) -> Result<()> {
    let is_right = |word: usize| {
        message.split_at(8 * word).1.read() == Some(u64::from_ne_bytes(pattern(serial, word)))
    };
    match message.len() / 8 {
        words @ 1.. if !thorough && all_stamped(serial, words, is_right) => Ok(()),
        _ => check_all(message, serial),
    }
}

#[cold]
fn check_all(message: View<'_>, serial: u64) -> Result<()> {
    let is_wrong = |&word: &usize| {
        let mut bytes = pattern(serial, word);
        message.split_at(8 * word).1.copy_to(&mut bytes);
        bytes != pattern(serial, word)
    };
    let wrong = (0..message.len().div_ceil(8)).find(is_wrong);
    wrong.map_or(Ok(()), |word| {
        Err(anyhow!("message {serial} arrived with wrong bytes at offset {}", 8 * word))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_fails_a_thorough_check() {
        for len in [1, 7, 8, 9, 100] {
            let mut message = vec![0; len];
            write(&mut message, 5, true);
            check(View::new(&message), 5, true).unwrap();
            for at in 0..len {
                message[at] ^= 1;
                assert!(check(View::new(&message), 5, true).is_err(), "byte {at} of {len}");
                message[at] ^= 1;
            }
        }
    }

    #[test]
    fn the_message_before_fails_a_timed_check() {
        for len in [1, 8, 4096] {
            let mut message = vec![0; len];
            write(&mut message, 5, false);
            check(View::new(&message), 5, false).unwrap();
            assert!(check(View::new(&message), 6, false).is_err(), "{len} bytes");
        }
    }
}
