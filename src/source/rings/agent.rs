//! The agent's messages: a word, then its arguments, with spaces between.

use crate::model::{
    event::{Agent, Found, Role},
    record::Allocator,
    units::Bytes,
};

pub fn parse(message: &str) -> Option<Agent> {
    let (word, rest) = split(message);
    let (first, after) = split(rest);
    Some(match (word, first) {
        ("role", _) => Agent::Role { role: role(first)?, addresses: numbers(after)? },
        ("step", _) => Agent::Step,
        ("pinned-pool", _) => Agent::PinnedPool(Bytes(first.parse().ok()?)),
        ("pinned-cache", _) => Agent::PinnedCache(Bytes(first.parse().ok()?)),
        ("pool", _) => {
            let [ordinal, size, used] = numbers(after)?.try_into().ok()?;
            let allocator = Allocator::with_key(first)?;
            Agent::Pool { allocator, ordinal: ordinal as u32, size: Bytes(size), used: Bytes(used) }
        }
        ("graph-pools", _) => Agent::GraphPools(ranges(rest)?),
        ("blocks", _) => Agent::Blocks { ordinal: first.parse().ok()?, blocks: ranges(after)? },
        ("blocks-end", _) => Agent::BlocksEnd,
        ("cell", _) => Agent::Cell { number: first.parse().ok()?, file: after.into() },
        ("ending", _) => Agent::Ending,
        ("trouble", _) => Agent::Trouble { part: first.into(), error: after.into() },
        _ => return None,
    })
}

/// What the agent says of the pools after an attach.
pub fn parse_older(message: &str) -> Option<Found> {
    let (word, rest) = split(message);
    let (first, after) = split(rest);
    match word {
        "older-segments" => {
            let (mapped, segments) = split(after);
            Some(Found::Segments { ordinal: first.parse().ok()?, mapped: mapped == "1", segments: ranges(segments)? })
        }
        "older-pool" => {
            let [ordinal, size, used] = numbers(after)?.try_into().ok()?;
            let allocator = if first == "async" { Allocator::Driver } else { Allocator::with_key(first)? };
            Some(Found::Pool { allocator, ordinal: ordinal as u32, size: Bytes(size), used: Bytes(used) })
        }
        _ => None,
    }
}

fn split(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

fn role(name: &str) -> Option<Role> {
    Some(match name {
        "gradients" => Role::Gradients,
        _ => return None,
    })
}

fn numbers(text: &str) -> Option<Vec<u64>> {
    text.split(' ').filter(|word| !word.is_empty()).map(|word| word.parse().ok()).collect()
}

fn ranges(text: &str) -> Option<Vec<(u64, Bytes)>> {
    Some(numbers(text)?.as_chunks().0.iter().map(|&[start, size]| (start, Bytes(size))).collect())
}
