//! Skips the lists of literals that long statements are mostly made of, 64 bytes at a time and without making tokens.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};
use memchr::memchr;

/// Shorter texts are read token by token, which tells more about their strings and their shape.
pub(super) const MIN_TEXT_LEN: usize = 32 << 10;

const BLOCK_LEN: usize = u64::BITS as usize;

/// They are reserved, so that only a dot before one could make it a name.
const CONSTANTS: [&[u8]; 3] = [b"null", b"true", b"false"];

/// Which bytes have their usual meaning in a text.
#[derive(Clone, Copy)]
pub(super) struct Plain {
    /// Backslashes do not escape.
    pub quotes: bool,
    /// No `-` operator leads to code.
    pub signs: bool,
}

pub(super) struct Skipped {
    /// The place after the last comma that was passed. The walk is in the same state there, but for the depth.
    pub end: usize,
    /// One more parenthesis is open there.
    pub is_in_row: bool,
    pub has_strings: bool,
}

/// From just after a comma, goes past numbers, plain strings, parameters, [`CONSTANTS`] and rows of those.
pub(super) fn skip_literals(text: &[u8], at: usize, plain: Plain) -> Skipped {
    dispatch!(Level::new(), simd => skip_blocks(simd, text, at, plain))
}

/// Whatever takes `simd` must be inlined, to be compiled for the instructions that it stands for.
#[inline(always)]
fn skip_blocks(simd: impl Simd, text: &[u8], mut at: usize, plain: Plain) -> Skipped {
    let (mut after_comma, mut comma_is_in_row, mut has_strings) = (at, false, false);
    let (mut quoted, mut in_row) = (0, 0);
    while let Some(bytes) = text[at..].first_chunk() {
        let block = Block::read(simd, bytes, plain);
        quoted = enclosed(block.quotes, quoted);
        if quoted == !0 && block.quotes == 0 {
            let Some(len) = memchr(b'\'', &text[at..]) else { break };
            at += len;
            continue;
        }
        in_row = enclosed((block.openings | block.closings) & !quoted, in_row);
        let unpaired = block.openings & !in_row | block.closings & in_row;
        let passed = below(first_obstacle(text, at, (block.others | unpaired) & !quoted));
        has_strings |= block.quotes & passed != 0;
        if let Some(comma) = (block.commas & passed & !quoted).checked_ilog2() {
            (after_comma, comma_is_in_row) = (at + comma as usize + 1, in_row >> comma & 1 == 1);
        }
        if passed != !0 {
            break;
        }
        at += BLOCK_LEN;
    }
    Skipped { end: after_comma, is_in_row: comma_is_in_row, has_strings }
}

/// Which bytes are of which kind, whether or not they are in a string. The lowest bit stands for the first byte.
struct Block {
    quotes: u64,
    commas: u64,
    openings: u64,
    closings: u64,
    /// None of those, nor a blank, nor part of a number or a parameter.
    others: u64,
}

impl Block {
    #[inline(always)]
    fn read(simd: impl Simd, bytes: &[u8; BLOCK_LEN], plain: Plain) -> Self {
        let bytes = u8x64::from_slice(simd, bytes);
        let quotes = if plain.quotes { bytes.simd_eq(b'\'').to_bitmask() } else { 0 };
        let signs = if plain.signs { bytes.simd_eq(b'-').to_bitmask() } else { 0 };
        let commas = bytes.simd_eq(b',').to_bitmask();
        let (openings, closings) = (bytes.simd_eq(b'(').to_bitmask(), bytes.simd_eq(b')').to_bitmask());
        let digits = (bytes - b'0').simd_le(9).to_bitmask();
        let prefixes = (signs | bytes.simd_eq(b'$').to_bitmask()) & digits >> 1;
        let inert = bytes.simd_eq(b' ') | bytes.simd_eq(b'\n') | bytes.simd_eq(b'\t') | bytes.simd_eq(b'.');
        let others = !(quotes | commas | openings | closings | digits | prefixes | inert.to_bitmask());
        Self { quotes, commas, openings, closings, others }
    }
}

/// The first of `others`, in the block at `start`, that does not belong to a constant. 64 if there is none.
#[inline(always)]
fn first_obstacle(text: &[u8], start: usize, mut others: u64) -> u32 {
    while others != 0 {
        let first = others.trailing_zeros();
        let Some(len) = constant_len(text, start + first as usize) else { return first };
        others &= !below(first + len as u32);
    }
    u64::BITS
}

/// The length of the constant at `start`, if it is a whole item of a list.
#[inline]
fn constant_len(text: &[u8], start: usize) -> Option<usize> {
    let (before, rest) = text.split_at(start);
    let word = CONSTANTS.iter().find(|word| rest.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word)))?;
    let is_item = matches!(before.trim_ascii_end().last(), Some(b',' | b'('))
        && matches!(rest.get(word.len()), Some(b',' | b')'));
    is_item.then_some(word.len())
}

/// The bytes from every other mark up to the next. `before` is the result for the block before this one.
#[inline(always)]
fn enclosed(marks: u64, before: u64) -> u64 {
    let carried = 0_u64.wrapping_sub(before >> (BLOCK_LEN - 1));
    carried ^ [1, 2, 4, 8, 16, 32].iter().fold(marks, |bits, distance| bits ^ bits << distance)
}

/// The bits that are lower than this one.
#[inline(always)]
fn below(bit: u32) -> u64 {
    !u64::MAX.unbounded_shl(bit)
}
