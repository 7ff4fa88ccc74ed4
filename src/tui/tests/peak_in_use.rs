//! The peak in use beside the peak total.

use super::{
    Rig,
    script::{GPU, Script, process},
};
use crate::{model::record::Process, tui::Source};

/// One function needs 4 GiB, and the next 98 MiB, for which the pool grows.
fn two_functions() -> Rig {
    let mut script = Script::machine(1);
    script.start(Process { traced: true, ..process(5, "python") }).holds(5, GPU, [600, 0, 0, 0, 0, 0]);
    script.at(1_000).holds(5, GPU, [600, 0, 0, 4096, 0, 0]);
    script.at(2_000).holds(5, GPU, [600, 0, 0, 0, 4096, 0]).mark("large");
    script.at(8_000).holds(5, GPU, [600, 0, 0, 98, 4096, 0]);
    script.at(9_000).holds(5, GPU, [600, 0, 0, 0, 4194, 0]).mark("small").at(10_000);
    Rig::new(Source::Watch, script)
}

#[test]
fn the_chart_flags_both_peaks_and_the_details_give_both_make_ups() {
    let mut rig = two_functions();
    rig.shows(&["▽", "peak 4.68 GiB", "At most 4.6 GiB in use"]);
    rig.press("\n");
    rig.shows(&["now peak in use", "workspace 0 98 4096", "in use 600 698 4696"]);
}

#[test]
fn each_stretch_has_its_own_peak_in_use() {
    let mut rig = two_functions();
    rig.press("t");
    rig.shows(&["Peak: 4.6 GiB, all in use, at 1.0 s."]);
    rig.press("t");
    rig.shows(&["Peak: 4.7 GiB, with 698 MiB in use, at 8.0 s."]);
    rig.press("Ncnc");
    rig.shows(&["peak between them 4696 4794 +98", "peak in use between them 600 698 +98"]);
}
