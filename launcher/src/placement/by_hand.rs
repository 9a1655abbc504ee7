//! An agent whose place is given by torchrun's flags alone.

use anyhow::{Result, ensure};
use rsrun_proto::job::NodeRange;

use super::{Discovery, ONE_NODE, Placement, default_port, named_endpoint, node_rank};
use crate::config::values::RankCount;
use crate::config::{Options, RendezvousBackend};

pub fn placement(options: &Options, nodes: NodeRange, ranks: RankCount, fresh_id: &str) -> Result<Placement> {
    if options.standalone {
        return Ok(Placement::new(ONE_NODE, None, ranks, Discovery::Alone { host: None, port: 0 }, fresh_id));
    }
    let node_rank = node_rank(options, nodes.max);
    if let Some(node_rank) = node_rank {
        ensure!(node_rank < nodes.max, "--node-rank {node_rank} is out of range for --nnodes {nodes}");
    }
    let (host, port) = named_endpoint(options);
    let is_anonymous = nodes.max == 1 && port.unwrap_or(0) == 0;
    let run_id = options.rdzv_id.as_deref().unwrap_or(if is_anonymous { fresh_id } else { "none" });
    if nodes.max == 1 {
        return Ok(Placement::new(nodes, None, ranks, Discovery::Alone { host, port: port.unwrap_or(0) }, run_id));
    }
    ensure!(port != Some(0), "port 0 picks a free port, which the other nodes of --nnodes {nodes} could not know");
    let (position, coordinates) = match options.rdzv_backend {
        RendezvousBackend::Static => (node_rank.or(Some(0)), Some(node_rank.unwrap_or(0) == 0)),
        RendezvousBackend::C10d => (node_rank, options.rdzv_conf.is_host),
    };
    let hosts = vec![host.unwrap_or("127.0.0.1".into())];
    let ports = vec![port.unwrap_or(default_port(options))];
    Ok(Placement::new(nodes, position, ranks, Discovery::Search { hosts, ports, coordinates, named: true }, run_id))
}
