//! Opens an attempt's store, on no more addresses than the job needs.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use rsrun_proto::job::Assignment;
use tokio::time::timeout;

use super::{Membership, connect};
use crate::agent::Agent;
use crate::os::limits;
use crate::placement::node::Node;

const HAIRPIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns its port.
pub async fn open_store(
    membership: &mut Membership,
    agent: &Agent,
    node: &Node,
    assignment: &Assignment,
) -> Result<u16> {
    let options = &agent.options;
    let placement = &agent.placement;
    membership.server.empty_store();
    membership.store_auth.refuse_all_pending();
    if assignment.attempt == 0 {
        for shortfall in limits::shortfalls(assignment.world_size(), placement.agents.max) {
            agent.say(&format!("{} {shortfall}", membership.offer.host));
        }
    }
    let job_address = assignment.network.as_ref().map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip);
    let may_be_called_anywhere = options.local_addr.is_some() || !options.store_allow.is_empty();
    if !membership.is_at_endpoint || !membership.coordinates {
        let listener = super::listen(Some(job_address).filter(|_| !may_be_called_anywhere), &[0])?;
        let port = listener.address().port();
        membership.server.listen_also(listener);
        return Ok(port);
    }

    let port = membership.server.port();
    let mut addresses = membership.server.agents_came_to();
    if let Some(name) = &membership.named_host {
        let named = super::local_addresses_of(name).await;
        if named.is_empty() {
            // The name is translated, so our own ranks may seem to come from a gateway.
            let greeted = timeout(HAIRPIN_TIMEOUT, connect::call(name, port, &membership.credentials)).await;
            let ourselves = greeted.into_iter().flatten().filter(|greeted| greeted.secret.is_some());
            ourselves.for_each(|greeted| membership.store_auth.note_translation(greeted.translation));
            return Ok(port);
        }
        // PyTorch insists on a name's IPv6 address, if it has one where the rank is.
        let known = &node.addresses;
        let is_called = |interface| known.iter().any(|its| its.interface == interface && addresses.contains(&its.ip));
        let siblings: Vec<IpAddr> =
            known.iter().filter(|its| is_called(its.interface.as_str())).map(|its| its.ip).collect();
        addresses.extend(named.into_iter().chain(siblings));
    }
    let expects_newcomers =
        !placement.started_together && (options.max_restarts > 0 || placement.agents.min < placement.agents.max);
    if !may_be_called_anywhere && !expects_newcomers && !placement.is_on_one_machine {
        let addresses: BTreeSet<IpAddr> = addresses.into_iter().chain([job_address]).collect();
        membership.server.listen_only_on(&addresses).await.with_context(|| format!("cannot listen on port {port}"))?;
    }
    Ok(port)
}
