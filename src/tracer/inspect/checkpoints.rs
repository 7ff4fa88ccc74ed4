//! Finds the inputs of checkpoints. PyTorch 2.16 keeps them in objects that the garbage collector does not track.

use super::{
    classes::{Class, Classes},
    graph::Link,
    objects::{Object, Python},
    torch::{Part, Torch},
};

/// The list that a checkpoint keeps its inputs in, and what that holds through them.
pub fn inputs_of(
    checkpoint: Object,
    python: Python,
    classes: &mut Classes,
    torch: &Torch,
) -> Option<(Object, Vec<(Part, Link)>)> {
    let (_, list) = python.attributes(checkpoint).find(|&(name, _)| python.ascii(name) == Some("saved_args"))?;
    let mut held = Vec::new();
    list.traverse(|address| {
        // SAFETY: the list keeps its items alive.
        let item = unsafe { Object::at(address) };
        // One that something else holds too is left to count as native.
        if item.is_some_and(|item| classes.of(item) == Class::Saved && item.references() == 1) {
            torch.held_by_saved_object(address, &mut held);
        }
        true
    });
    Some((list, held))
}
