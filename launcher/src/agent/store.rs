//! Opens an attempt's store, on no more addresses than the job needs.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use rsrun_proto::job::Assignment;
use tokio::time::timeout;

use super::{Member, calling, meet};
use crate::process::limits;

const HAIRPIN_PATIENCE: Duration = Duration::from_secs(2);

impl Member {
    /// Returns its port.
    pub(super) async fn open_store(&mut self, assignment: &Assignment) -> Result<u16> {
        let (options, place) = (&self.agent.options, &self.agent.place);
        self.membership.server.empty_store();
        self.membership.doorman.turn_away_all_who_wait();
        if assignment.attempt == 0 {
            limits::shortfalls(assignment.world_size(), place.agents.max)
                .for_each(|text| self.say(&format!("{} {text}", self.host)));
        }
        let job_address = assignment.network.as_ref().map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip);
        let may_be_called_anywhere = options.local_addr.is_some() || !options.store_allow.is_empty();
        if !self.membership.is_at_endpoint || !self.membership.coordinates {
            let listener = meet::listen(Some(job_address).filter(|_| !may_be_called_anywhere), &[0])?;
            let port = listener.address().port();
            self.membership.server.listen_also(listener);
            return Ok(port);
        }

        let (port, mut addresses) = (self.membership.server.port(), self.membership.server.agents_came_to());
        if let Some(name) = &self.membership.named_host {
            let named = meet::local_addresses_of(name).await;
            if named.is_empty() {
                // The name is translated, so our own ranks may seem to come from a gateway.
                let greeted = timeout(HAIRPIN_PATIENCE, calling::call(name, port, &self.membership.credentials)).await;
                let ourselves = greeted.into_iter().flatten().filter(|greeted| greeted.secret.is_some());
                ourselves.for_each(|greeted| self.membership.doorman.note_translation(greeted.translation));
                return Ok(port);
            }
            // PyTorch insists on a name's IPv6 address, if it has one where the rank is.
            let known = &self.equipment.node.addresses;
            let is_called =
                |interface| known.iter().any(|its| its.interface == interface && addresses.contains(&its.ip));
            let siblings: Vec<IpAddr> =
                known.iter().filter(|its| is_called(its.interface.as_str())).map(|its| its.ip).collect();
            addresses.extend(named.into_iter().chain(siblings));
        }
        let expects_newcomers =
            !place.started_together && (options.max_restarts > 0 || place.agents.min < place.agents.max);
        if !may_be_called_anywhere && !expects_newcomers && !place.is_on_one_machine {
            let addresses: BTreeSet<IpAddr> = addresses.into_iter().chain([job_address]).collect();
            self.membership
                .server
                .listen_only_on(&addresses)
                .await
                .with_context(|| format!("cannot listen on port {port}"))?;
        }
        Ok(port)
    }
}
