//! The names of brokers and nodes in the database.

use crate::model::{Name, NodeIndex};

/// What a broker and its nodes are called in the database.
#[derive(Clone, Debug)]
pub struct BrokerNames {
    pub broker: Name,
    pub nodes: Vec<String>,
}

impl BrokerNames {
    /// In a cluster of agents a node is named by its key, because members may have different URLs
    /// for the same node.
    pub(super) fn node_name(&self, node: NodeIndex) -> String {
        self.nodes.get(node as usize).cloned().unwrap_or_else(|| format!("#{node:08x}"))
    }

    /// Returns `None` for a node that is no longer listed in the settings.
    pub(super) fn node_named(&self, name: &str) -> Option<NodeIndex> {
        let index = self.nodes.iter().position(|it| it == name).map(|index| index as NodeIndex);
        index.or_else(|| NodeIndex::from_str_radix(name.strip_prefix('#')?, 16).ok())
    }
}
