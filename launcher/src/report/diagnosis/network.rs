//! Finds the ranks that are not late, but cannot reach the store or each other.

use std::collections::HashMap;
use std::net::SocketAddr;

use rsrun_proto::job::{AgentInfo, SeenCall};

use super::ranks::{SeenRank, agreeing, fold, named};

pub struct NetworkFault {
    pub text: String,
    pub hint: &'static str,
}

/// The one that best explains the others.
pub fn obstacle(ranks: &[SeenRank], store: &str) -> Option<NetworkFault> {
    other_store(ranks, store).or_else(|| useless_address(ranks)).or_else(|| silent_pair(ranks))
}

fn other_store(ranks: &[SeenRank], store: &str) -> Option<NetworkFault> {
    let sought = |rank: &SeenRank| rank.call().and_then(|call| call.store.clone());
    let is_lasting = |rank: &&SeenRank| {
        rank.wait.as_ref().is_some_and(|(call, waited)| call.name == SeenCall::INIT && waited.as_millis() > 400)
            // One that has published its address has been there, and has let go of the store because it is ending.
            && rank.published.is_none()
    };
    let mut groups = fold(ranks.iter().filter(is_lasting).filter(|rank| !rank.is_at_store), sought);
    // A program may well have a store of its own, if all its ranks agree on it. Without the hook, none is known.
    let usual = match ranks.iter().any(|rank| rank.is_at_store) {
        true => format!("the job's store is at {store}"),
        false if groups.len() == 1 && sought(groups[0][0]).is_some_and(|sought| sought == store) => String::new(),
        false => format!("the others look at {}", sought(groups.pop()?[0])?),
    };
    let strays = groups.first()?;
    let address = sought(strays[0])?;
    Some(if address == store {
        let text = format!("{} cannot connect to the store at {store}", named(strays));
        NetworkFault { text, hint: "a firewall may close that port" }
    } else {
        let text =
            format!("{} {} {address} for the store, but {usual}", named(strays), agreeing("is calling", strays.len()));
        NetworkFault {
            text,
            hint: "the program may set MASTER_ADDR, MASTER_PORT or init_method; rsrun sets what it needs",
        }
    })
}

fn useless_address(ranks: &[SeenRank]) -> Option<NetworkFault> {
    let mut agent_infos: Vec<&AgentInfo> = ranks.iter().map(|rank| rank.agent_info).collect();
    agent_infos.dedup_by_key(|agent_info| &agent_info.network_stack);
    let mut holders = HashMap::<_, Vec<&AgentInfo>>::new();
    for &agent_info in &agent_infos {
        for (_, ip) in &agent_info.addresses {
            holders.entry(*ip).or_default().push(agent_info);
        }
    }
    let flaw = |rank: &SeenRank| {
        let ip = rank.published?.ip();
        let is_foreign = |agent_info: &&&AgentInfo| agent_info.network_stack != rank.agent_info.network_stack;
        if ip.is_loopback() {
            return agent_infos.iter().find(is_foreign).map(|_| format!("{ip}, a loopback address"));
        }
        let (name, _) = rank.agent_info.addresses.iter().find(|(_, own)| *own == ip)?;
        holders[&ip].iter().find(is_foreign).map(|_| format!("{ip} ({name}), which other nodes have too"))
    };
    let culprits = fold(ranks.iter().filter(|rank| flaw(rank).is_some()), flaw).pop()?;
    Some(NetworkFault {
        text: format!(
            "{} {} {}",
            named(&culprits),
            agreeing("has told the others to connect to", culprits.len()),
            flaw(culprits[0])?
        ),
        hint: "the program may set or remove GLOO_SOCKET_IFNAME; without it, gloo goes by /etc/hosts",
    })
}

fn silent_pair(ranks: &[SeenRank]) -> Option<NetworkFault> {
    let listening = ranks.iter().flat_map(|rank| {
        let addresses = rank.seen.into_iter().flat_map(|seen| seen.sockets.listening.iter().copied());
        addresses.chain(rank.published).map(move |address| (address, rank))
    });
    let listeners: HashMap<SocketAddr, &SeenRank> = listening.collect();
    let hosts: HashMap<_, _> = ranks
        .iter()
        .flat_map(|rank| rank.agent_info.addresses.iter().map(|(_, ip)| (*ip, &rank.agent_info.host)))
        .collect();
    let unanswered =
        |rank: &SeenRank| rank.seen?.sockets.unanswered.iter().copied().find(|far| hosts.contains_key(&far.ip()));
    let callers =
        fold(ranks.iter().filter(|rank| unanswered(rank).is_some()), |rank| unanswered(rank).map(|far| far.ip()))
            .pop()?;
    let address = unanswered(callers[0])?;
    let whom = listeners.get(&address).map_or(hosts[&address.ip()].clone(), |rank| named(&[rank]));
    Some(NetworkFault {
        text: format!("{} cannot reach {whom}: packets to {address} get no answer", named(&callers)),
        hint: "ranks need all high ports open between all nodes; rsrun doctor tries the pairs",
    })
}
