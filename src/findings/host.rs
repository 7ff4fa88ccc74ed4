//! Host memory that looks used and is not, or that is used and no RSS shows.

use super::input::{Claim, RuleInput, at_least, figure, first_few};
use crate::model::{bands::Band, pools::POOLS, record::owner, shared_files::MAKERS, units::Bytes};

pub fn pinned_cache(input: &RuleInput) -> Option<Claim> {
    let held_by = |name| input.detail().owners_of(Band::Cached).filter(move |it| it.name == name).map(|it| it.bytes);
    let caches = || POOLS.iter().filter_map(|row| row.pinned).filter(|&(name, _)| held_by(name).next().is_some());
    let returnable: Bytes = caches().flat_map(|(name, _)| held_by(name)).sum();
    let (bytes, remedy) = if let Some(bytes) = at_least(returnable, 8) {
        let calls: Vec<_> = caches().map(|(_, call)| call).collect();
        (bytes, input.returned_by(&calls.join(" with ")) + &input.release_offer())
    } else {
        let remedy = "This version of PyTorch has no call that returns it. Pin fewer sizes, or pin less at once.";
        (at_least(held_by(owner::PINNED_FOR_GOOD).sum(), 8)?, remedy.into())
    };
    let figure = input.figure(bytes, Band::Cached);
    let text = format!(
        "{figure} of pinned memory was freed and is kept for reuse. Each block is rounded up to a power of two."
    );
    // Each step of training takes it again, for its batch or to exchange gradients.
    let needs_attention = input.is_much(bytes) && !input.is_training();
    Some(input.claim(bytes, Band::Cached, text, remedy).needing_attention_if(needs_attention))
}

pub fn malloc_retained(input: &RuleInput) -> Option<Claim> {
    let bytes = at_least(input.owned(Band::Cached, owner::MALLOC_FREE), 32)?;
    let text = format!("{} of heap was freed, and malloc keeps it.", input.figure(bytes, Band::Cached));
    let remedy = input.returned_by("ctypes.CDLL(None).malloc_trim(0)") + &input.release_offer();
    Some(input.claim(bytes, Band::Cached, text, remedy).needing_attention_if(input.is_much(bytes)))
}

pub fn shared_memory(input: &RuleInput) -> Option<Claim> {
    // The files go with the workers, so a job that has ended is judged by the most that it had.
    let (files, is) = match (input.life.alive_at(input.at), input.detail()) {
        (true, detail) => (detail.shared_files.as_ref()?, "has"),
        (false, detail) => (detail.most_shared_files.as_ref()?, "had up to"),
    };
    let bytes = at_least(files.bytes, if files.nearly_fills() { 1 } else { 128 })?;
    let maker = MAKERS.iter().find(|maker| maker.prefix == files.maker);
    let (all, what) = (figure(bytes, files.estimated), maker.map_or("files", |maker| maker.what));
    let each = if files.count > 1 { format!("{}, of up to {}", files.count, files.largest) } else { "one".into() };
    let mut text =
        format!("The job {is} {all} of {what} in /dev/shm ({each}), with {} of {} free.", files.free, files.size);
    let is_unmapped = files.unmapped.0 > bytes.0 / 2;
    if is_unmapped {
        text = format!("{text} No RSS shows {} of it, which is open but not mapped.", files.unmapped);
    }
    let look = "Look for files that the job is done with, and close and delete them.";
    let mut remedy = maker.map_or(look, |maker| maker.remedies[usize::from(is_unmapped)]).to_owned();
    if files.nearly_fills() {
        let larger = format!("--shm-size={}g", (files.size.0 * 4).div_ceil(Bytes::gib(2).0) * 2);
        remedy = format!("Make /dev/shm larger (Docker: {larger}; Kubernetes: an emptyDir of medium Memory). {remedy}");
    }
    // A healthy data loader has some batches there too.
    let is_much = files.nearly_fills() || bytes >= input.bands().total().max(Bytes::gib(1));
    Some(Claim::new(bytes, text, remedy).estimated_if(files.estimated).needing_attention_if(is_much))
}

pub fn mapped_weights(input: &RuleInput) -> Option<Claim> {
    let bytes = at_least(input.owned(Band::Model, owner::WEIGHT_FILE), 8)?;
    let files = input.detail().owners_of(Band::Model).filter_map(|file| file.name.strip_prefix(owner::WEIGHT_FILE));
    let files = first_few(files.map(str::to_owned), ", ");
    let text = format!("{} is pages of mapped weight files: {files}.", input.figure(bytes, Band::Model));
    Some(input.claim(bytes, Band::Model, text, "None is needed: the kernel reclaims them when memory is short."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        findings::{Finding, Kind, fixture::*},
        model::record::Memory,
    };

    fn with(band: Band, name: &str, size: u64, kind: Kind) -> Option<Finding> {
        let owners = vec![owner(band, name, size), owner(band, "other", 100)];
        Job::traced().holding(Memory::Host, &[(band, size + 100)], kind, |it| it.owners = owners)
    }

    #[test]
    fn pinned_cache_is_the_freed_pinned_memory() {
        assert_says(with(Band::Cached, owner::PINNED_CACHE, 512, Kind::PinnedCache), 512, &["_host_emptyCache"]);
    }

    #[test]
    fn pinned_cache_is_quiet_about_pinned_memory_in_use() {
        assert_eq!(with(Band::Workspace, "pinned", 512, Kind::PinnedCache), None);
    }

    #[test]
    fn malloc_retained_is_quiet_about_the_usual_slack() {
        assert_eq!(with(Band::Cached, owner::MALLOC_FREE, 9, Kind::MallocRetained), None);
    }

    #[test]
    fn mapped_weights_names_the_files() {
        assert_says(with(Band::Model, "weight file a.gguf", 900, Kind::MappedWeights), 900, &[": a.gguf.", "reclaims"]);
    }

    #[test]
    fn mapped_weights_is_quiet_about_parameters_on_the_heap() {
        assert_eq!(with(Band::Model, "parameters", 900, Kind::MappedWeights), None);
    }
}
