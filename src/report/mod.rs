//! Explains a history: as text, JSON, a web page or metrics. Nothing here depends on the machine that reads it.

mod budget;
mod chart;
mod cluster;
pub mod diff;
mod flame;
mod html;
mod job_only;
mod json;
mod json_out;
mod layout;
mod measured;
mod metrics;
mod modules;
mod once;
mod release;
mod summary;
mod tables;
mod text;
mod together;
mod trouble;
mod view;
mod words;

pub use self::{
    budget::{Budget, BudgetCheck, HostTally, Verdict},
    cluster::{JsonPart, Overview, cluster_json, nodes_text},
    flame::{By, folded},
    html::{diff_html, html},
    job_only::keep_job_only,
    json::json,
    json_out::{json_text, write_json},
    measured::{measured_json, measured_text},
    metrics::metrics,
    once::once_text,
    release::{release_json, release_text},
    summary::{Listed, summary},
    text::text,
    words::mark_names,
};
