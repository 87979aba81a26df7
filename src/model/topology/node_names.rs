//! Works out which node is behind each advertised address. The Stream protocol knows only the
//! addresses, and the management API only the names.

use std::collections::{BTreeMap, BTreeSet};

use super::Members;
use crate::model::Name;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Advertised {
    pub host: Name,
    pub port: u32,
}

impl std::fmt::Display for Advertised {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

/// Whether an address could be that of a node with this name and stream port.
type Clue<'a> = &'a dyn Fn(&Advertised, &Name, u32) -> bool;

#[derive(Debug, Default)]
pub struct NodeNames(pub BTreeMap<Advertised, Name>);

impl NodeNames {
    /// Matches addresses to nodes. `listeners` has each running node with its stream ports, and
    /// `streams` has each stream as the Stream protocol and the management API describe it.
    pub fn learn(
        &mut self,
        listeners: &[(Name, u32)],
        streams: &[(&Members<Advertised>, &Members)],
    ) {
        let addresses: BTreeSet<&Advertised> =
            streams.iter().flat_map(|(seen, _)| seen.running()).collect();
        // The two descriptions are read a moment apart, and so can differ around an election.
        let mut votes = BTreeMap::<(&Advertised, &Name), usize>::new();
        for pair in streams
            .iter()
            .filter_map(|(seen, named)| seen.leader.as_ref().zip(named.leader.as_ref()))
        {
            *votes.entry(pair).or_default() += 1;
        }

        let mut known = std::mem::take(&mut self.0);
        let label = |host: &str| host.split('.').next().unwrap_or_default().to_owned();
        let host_of = |node: &str| node.rsplit('@').next().unwrap_or_default().to_owned();
        let clues: [Clue; 5] = [
            &|address, node, _| host_of(node) == *address.host,
            &|address, node, _| label(&host_of(node)) == label(&address.host),
            &|address, _, port| port == address.port,
            &|address, node, _| known.get(address) == Some(node),
            &|address, node, _| votes.contains_key(&(address, node)),
        ];
        let by_elimination = |_: &Advertised, _: &Name, _| true;
        for clue in clues.into_iter().chain([&by_elimination as _]) {
            let fits = |address, (node, port): &(Name, u32)| clue(address, node, *port);
            for address in &addresses {
                let is_free = |(node, _): &&(Name, u32)| self.0.values().all(|taken| taken != node);
                let fitting: Vec<_> =
                    listeners.iter().filter(is_free).filter(|it| fits(*address, it)).collect();
                let Some(first) = fitting.first().filter(|_| !self.0.contains_key(*address)) else {
                    continue;
                };
                let mut rivals = addresses
                    .iter()
                    .filter(|other| *other != address && !self.0.contains_key(**other));
                if fitting.iter().all(|it| it.0 == first.0)
                    && !rivals.any(|other| fits(*other, first))
                {
                    self.0.insert((*address).clone(), first.0.clone());
                }
            }
        }

        // A node that hosts nothing just now keeps its name.
        known.retain(|_, node| {
            listeners.iter().any(|(running, _)| running == node)
                && self.0.values().all(|taken| taken != node)
        });
        known.append(&mut self.0);
        self.0 = known;
    }

    pub fn address_of(&self, node: &Name) -> Option<&Advertised> {
        self.0.iter().find_map(|(address, name)| (name == node).then_some(address))
    }

    /// Translates `seen` into node names. If any address has no name yet, returns `named`, the
    /// management API's description.
    pub fn name(&self, seen: &Members<Advertised>, named: &Members) -> Members {
        let names = seen.running().map(|address| self.0.get(address).cloned());
        let Some(mut names) = names.collect::<Option<Vec<Name>>>() else { return named.clone() };
        let all = named.running().chain(&named.offline);
        let offline = all.filter(|node| !names.contains(node)).cloned().collect();
        let leader = seen.leader.as_ref().map(|_| names.remove(0));
        Members { leader, replicas: names.into_iter().collect(), offline }
    }
}
