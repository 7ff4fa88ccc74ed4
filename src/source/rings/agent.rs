//! The agent's messages: a word, then its arguments, with spaces between.

use crate::model::{
    event::{Agent, CalledFor, Found, Role, TensorRt},
    record::{Allocator, Engine, Keeper},
    units::Bytes,
};

pub fn parse(message: &str) -> Option<Agent> {
    let (word, rest) = split(message);
    let (first, after) = split(rest);
    Some(match (word, first) {
        ("role", "gradients") => Agent::Role { role: Role::Gradients, addresses: numbers(after)? },
        ("step", _) => Agent::Step,
        ("stepped", _) => Agent::Stepped,
        ("cap", _) => {
            let bytes = Some(Bytes(after.parse().ok()?)).filter(|&bytes| bytes > Bytes::ZERO);
            Agent::Cap { ordinal: first.parse().ok()?, bytes }
        }
        ("pinned-pool", _) => Agent::PinnedPool(Bytes(first.parse().ok()?)),
        ("pool", _) => {
            let [ordinal, size, used] = numbers(after)?.try_into().ok()?;
            let allocator = Allocator::with_key(first)?;
            Agent::Pool { allocator, ordinal: ordinal as u32, size: Bytes(size), used: Bytes(used) }
        }
        ("pinned-uncounted", _) => Agent::PinnedUncounted { can_be_emptied: first == "1" },
        ("pinned-free", _) => Agent::PinnedFree(Allocator::with_key(first)?, Bytes(after.parse().ok()?)),
        ("private-pools", _) => Agent::PrivatePools(private_pools(rest)?),
        ("queued", _) => Agent::Queued(Allocator::with_key(first)?, numbers(after)?),
        ("engine", _) => Agent::Engine(Engine::with_key(first)?),
        ("pool-peak", _) => {
            let [ordinal, used] = numbers(after)?.try_into().ok()?;
            Agent::PoolPeak { allocator: Allocator::with_key(first)?, ordinal: ordinal as u32, used: Bytes(used) }
        }
        ("loaded", _) => Agent::Loaded(Allocator::with_key(first)?),
        ("setting", _) => Agent::Setting { name: first.into(), value: after.into() },
        ("offloaded", _) => Agent::Offloaded(Bytes(first.parse().ok()?)),
        ("teardown", _) => Agent::Teardown,
        ("blocks", _) => Agent::Blocks { ordinal: first.parse().ok()?, blocks: ranges(after)? },
        ("blocks-end", _) => Agent::BlocksEnd,
        ("cell", _) => Agent::Cell { number: first.parse().ok()?, file: after.into() },
        ("ending", _) => Agent::Ending,
        ("tensorrt", "return") => Agent::TensorRt(TensorRt::Return),
        ("tensorrt", "given") => Agent::TensorRt(TensorRt::Given(after.parse().ok()?)),
        ("tensorrt", _) => Agent::TensorRt(TensorRt::Call(called_for(first)?, after.parse().ok()?)),
        ("unhooked", _) => Agent::Unhooked(first.into()),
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

fn called_for(word: &str) -> Option<CalledFor> {
    Some(match word {
        "build" => CalledFor::Build,
        "engine" => CalledFor::Engine,
        "context" => CalledFor::ExecutionContext,
        _ => return None,
    })
}

fn private_pools(text: &str) -> Option<Vec<(Keeper, u64, Bytes)>> {
    let segment = |&[keeper, address, size]: &[&str; 3]| {
        let keeper = match keeper {
            "graph" => Keeper::Graph,
            "compiler" => Keeper::Compiler,
            "mempool" => Keeper::MemPool,
            _ => return None,
        };
        Some((keeper, address.parse().ok()?, Bytes(size.parse().ok()?)))
    };
    text.split_whitespace().collect::<Vec<_>>().as_chunks().0.iter().map(segment).collect()
}

fn numbers(text: &str) -> Option<Vec<u64>> {
    text.split(' ').filter(|word| !word.is_empty()).map(|word| word.parse().ok()).collect()
}

fn ranges(text: &str) -> Option<Vec<(u64, Bytes)>> {
    Some(numbers(text)?.as_chunks().0.iter().map(|&[start, size]| (start, Bytes(size))).collect())
}
