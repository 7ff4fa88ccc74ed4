//! What CUDA's libraries take for themselves, and the call that frees it for whoever made it.

use super::input::{Claim, RuleInput, at_least, first_few};
use crate::model::{
    bands::Band,
    breakdown::Part,
    record::{Allocator, LibraryCall, owner},
    units::Bytes,
};

/// A library, and the call of its own that frees its state.
const OWN_CALLS: [(&str, &str); 6] = [
    ("cuFFT", "cufftDestroy frees a plan."),
    ("NCCL", "ncclCommDestroy frees most of NCCL's part."),
    ("cuBLAS", "cublasDestroy frees a handle."),
    ("cuDNN", "cudnnDestroy frees a handle."),
    ("cuSOLVER", "cusolverDnDestroy frees a handle."),
    ("cuSPARSE", "cusparseDestroy frees a handle."),
];
/// More handles from one line than this are unlikely to be one for each stream or thread.
const MANY_HANDLES: u32 = 8;

pub fn library_state(input: &RuleInput) -> Option<Claim> {
    let in_pool = input.detail().cublas_workspaces + input.owned(Band::Libraries, owner::ALGORITHM_SEARCH);
    let bytes = input.bands().get(Band::Libraries) - in_pool - input.owned(Band::Libraries, owner::BUILDER);
    let bytes = at_least(bytes, 4)?;
    let figure = input.figure(bytes, Band::Libraries);
    let mut owners: Vec<_> =
        input.detail().owners_of(Band::Libraries).map(|owner| (owner.bytes, owner.name.as_str())).collect();
    let told_elsewhere = [owner::OUTSIDE_POOL, owner::CUBLAS_WORKSPACES, owner::ALGORITHM_SEARCH, owner::BUILDER];
    owners.retain(|(_, name)| !told_elsewhere.contains(name));
    owners.sort_by(|a, b| b.cmp(a));
    if owners.is_empty() {
        let text =
            format!("{figure} is outside the pool and the context: most likely libraries' handles, plans and kernels.");
        let remedy = "`vramscope run` names each library, and the call that frees it.";
        return Some(input.claim(bytes, Band::Libraries, text, remedy));
    }
    let part = |&(bytes, name): &(Bytes, &str)| match input.life.process.communicators.filter(|_| name == "NCCL") {
        Some(1) => format!("{name} {bytes} (the process has 1 communicator)"),
        Some(count) => format!("{name} {bytes} (the process has {count} communicators)"),
        None => format!("{name} {bytes}"),
    };
    let parts = first_few(owners.iter().map(part), ", ");
    let largest = input.detail().library_calls.first().filter(|call| call.bytes >= Bytes::mib(4));
    let origin = largest.map(|call| format!(" {} is for {}.", call.bytes, call.name())).unwrap_or_default();
    let text = format!("{figure} is held by libraries, outside any pool: {parts}.{origin}");
    let remedy = match largest {
        Some(call) => call_remedy(call),
        // A recording may be from before calls were kept.
        None if input.detail().library_calls.is_empty() => {
            let by = input.uses(Allocator::PyTorch).then_some(Allocator::PyTorch);
            owners
                .iter()
                .filter(|(bytes, _)| *bytes > Bytes::mib(16))
                .find_map(|(_, name)| way_to_free(name, by))
                .map(str::to_owned)
        }
        None => None,
    };
    let remedy = remedy.map(|remedy| format!("{remedy} ")).unwrap_or_default();
    Some(input.claim(bytes, Band::Libraries, text, format!("{remedy}Loaded kernels stay until the context goes.")))
}

pub fn call_remedy(call: &LibraryCall) -> Option<String> {
    let way = way_to_free(&call.library, call.by)?;
    let is_leak = call.by.is_none() && call.handles.is_some_and(|count| count > MANY_HANDLES);
    Some(if is_leak { format!("Make one handle and keep it, or destroy each: {way}") } else { way.into() })
}

fn way_to_free(library: &str, by: Option<Allocator>) -> Option<&'static str> {
    let own = OWN_CALLS.iter().find(|(name, _)| *name == library)?.1;
    let mut frameworks = by.iter().flat_map(|by| by.row().library_remedies);
    Some(frameworks.find(|(name, _)| library.starts_with(name)).map_or(own, |(_, remedy)| remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        findings::{Kind, fixture::*},
        model::record::Detail,
    };

    #[test]
    fn library_state_leaves_out_the_workspaces_and_gives_the_largest_librarys_call() {
        let found = Job::traced().holding(GPU, &[(Band::Libraries, 230)], Kind::LibraryState, |it| {
            it.owners = [("cuFFT", 100), ("cuBLAS", 66), ("cuBLAS workspaces", 64)]
                .map(|(name, size)| owner(Band::Libraries, name, size))
                .into();
            it.cublas_workspaces = Bytes::mib(64);
        });
        assert_says(found, 166, &["cuFFT 100 MiB, cuBLAS 66 MiB.", "cufftDestroy"]);
    }

    #[test]
    fn library_state_is_quiet_when_all_of_it_is_in_the_pool() {
        let fill = |it: &mut Detail| it.cublas_workspaces = Bytes::mib(64);
        assert_eq!(Job::traced().holding(GPU, &[(Band::Libraries, 64)], Kind::LibraryState, fill), None);
    }

    #[test]
    fn handles_are_counted_by_line_and_freed_as_their_maker_would() {
        let made_by = |by| {
            Job::traced().holding(GPU, &[(Band::Libraries, 640)], Kind::LibraryState, |it| {
                let (library, bytes, place) = ("cuBLAS".into(), Bytes::mib(640), Some(place("fit.cpp", 9)));
                it.owners = vec![owner(Band::Libraries, "cuBLAS", 640)];
                it.library_calls =
                    vec![LibraryCall { library, bytes, place, handles: Some(10), by, ..LibraryCall::default() }];
            })
        };
        assert_says(made_by(None), 640, &["10 cuBLAS handles from fit.cpp:9", "Make one handle", "cublasDestroy"]);
        assert!(!made_by(None).unwrap().remedy.contains("orch"));
        assert!(!made_by(Some(Allocator::PyTorch)).unwrap().remedy.contains("cublasDestroy"));
    }
}
