//! The way to the coordinator for background tasks, which outlast a change of coordinator.

use std::sync::{Arc, Mutex};

use rsrun_proto::job::Report;
use rsrun_server::CoordinatorLink;
use tokio::sync::mpsc::WeakUnboundedSender;

#[derive(Clone, Default)]
pub struct Reporter(Arc<Mutex<Option<WeakUnboundedSender<Report>>>>);

impl Reporter {
    pub fn connect(&self, link: &CoordinatorLink) {
        *self.0.lock().unwrap() = Some(link.reports.downgrade());
    }

    /// Returns whether there is a coordinator to send it to.
    pub fn send(&self, report: Report) -> bool {
        let reports = self.0.lock().unwrap().as_ref().and_then(WeakUnboundedSender::upgrade);
        reports.is_some_and(|reports| reports.send(report).is_ok())
    }
}
