//! The three formats in which CPython maps bytecode to lines.

/// The line of the instruction `offset` bytes into a code object that starts on line `first`.
pub fn line(minor: u64, table: &[u8], first: u32, offset: u64) -> u32 {
    // A frame that has not started has an offset just below zero.
    if offset >= 1 << 31 {
        return first;
    }
    let change = match minor {
        9 => from_starts(table, offset),
        10 => from_ranges(table, offset),
        _ => from_locations(table, offset),
    };
    first.saturating_add_signed(change)
}

/// Pairs: the distance to where a line starts, and the change of line there.
fn from_starts(table: &[u8], offset: u64) -> i32 {
    let (mut start, mut change) = (0, 0i32);
    for &[distance, step] in table.as_chunks().0 {
        start += u64::from(distance);
        if start > offset {
            break;
        }
        change = change.wrapping_add(i32::from(step as i8));
    }
    change
}

/// Pairs: the length of a range, and the change of line at its start; -128 is no line.
fn from_ranges(table: &[u8], offset: u64) -> i32 {
    let (mut end, mut change) = (0, 0i32);
    for &[length, step] in table.as_chunks().0 {
        end += u64::from(length);
        if step as i8 != i8::MIN {
            change = change.wrapping_add(i32::from(step as i8));
        }
        if end > offset {
            break;
        }
    }
    change
}

/// Entries that each start with a byte whose top bit is set: a form, and a count of two-byte instructions.
fn from_locations(table: &[u8], offset: u64) -> i32 {
    let (mut end, mut change) = (0, 0i32);
    for (index, &lead) in table.iter().enumerate().filter(|(_, byte)| *byte & 0x80 != 0) {
        end += 2 * (u64::from(lead & 7) + 1);
        change = change.wrapping_add(match lead >> 3 & 15 {
            form @ 10..=12 => i32::from(form - 10),
            13 | 14 => signed_varint(&table[index + 1..]),
            _ => 0,
        });
        if end > offset {
            break;
        }
    }
    change
}

fn signed_varint(bytes: &[u8]) -> i32 {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(5).enumerate() {
        value |= i32::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}
