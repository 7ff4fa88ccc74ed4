//! What the screen shows of many nodes or tasks: a feed for each, and the cluster that they make.

use std::sync::{Arc, Mutex};

use super::{
    Feed,
    wakeups::{Input, RedrawReason},
};
use crate::{findings::cluster::Cluster, os::lock::lock};

#[derive(Clone)]
pub struct Sources {
    /// It has no records, and stands for a source that is not there.
    blank: Feed,
    feeds: Arc<Mutex<Vec<Feed>>>,
    cluster: Arc<Mutex<Arc<Cluster>>>,
}

impl Sources {
    pub(super) fn new(blank: Feed) -> Self {
        Self { blank, feeds: Arc::default(), cluster: Arc::default() }
    }

    /// The feed of the next of the cluster's outlines.
    pub fn add(&self) -> Feed {
        lock(&self.feeds).push_mut(self.blank.sibling()).clone()
    }

    pub fn feed(&self, source: usize) -> Feed {
        lock(&self.feeds).get(source).unwrap_or(&self.blank).clone()
    }

    pub fn show(&self, cluster: Cluster) {
        // The former is dropped outside the lock.
        let _former = std::mem::replace(&mut *lock(&self.cluster), Arc::new(cluster));
        self.blank.send(Input::RedrawReason(RedrawReason::Change));
    }

    pub fn cluster(&self) -> Arc<Cluster> {
        Arc::clone(&lock(&self.cluster))
    }
}
