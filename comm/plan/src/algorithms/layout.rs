//! Which ranks share a node.

use std::collections::HashMap;
use std::hash::Hash;

#[derive(Debug, Clone)]
pub struct Layout {
    /// The ranks of each node, in order. Nodes are ordered by their first ranks.
    nodes: Vec<Vec<usize>>,
    /// Each rank's node, and its place there.
    places: Vec<(usize, usize)>,
    fewest: usize,
    most: usize,
}

impl Layout {
    /// Takes the name of each rank's node. A node's ranks need not be consecutive.
    pub fn new(names: impl IntoIterator<Item = impl Hash + Eq>) -> Layout {
        let mut numbers = HashMap::new();
        let mut nodes = Vec::<Vec<usize>>::new();
        let mut places = Vec::new();
        for (rank, name) in names.into_iter().enumerate() {
            let node = *numbers.entry(name).or_insert(nodes.len());
            nodes.resize(numbers.len(), Vec::new());
            places.push((node, nodes[node].len()));
            nodes[node].push(rank);
        }
        let sizes = || nodes.iter().map(Vec::len);
        let fewest = sizes().min().unwrap_or(0);
        let most = sizes().max().unwrap_or(0);
        Layout { nodes, places, fewest, most }
    }

    pub fn ranks(&self) -> usize {
        self.places.len()
    }

    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    pub fn node_of(&self, rank: usize) -> usize {
        self.places[rank].0
    }

    pub fn fewest_on_a_node(&self) -> usize {
        self.fewest
    }

    pub fn most_on_a_node(&self) -> usize {
        self.most
    }

    pub fn members(&self, node: usize) -> &[usize] {
        &self.nodes[node]
    }

    /// The rank of `node` that handles the data of `owner`. Different owners get different ranks, to share the work.
    pub(crate) fn relay(&self, node: usize, owner: usize) -> usize {
        self.nodes[node][self.places[owner].1 % self.nodes[node].len()]
    }
}
