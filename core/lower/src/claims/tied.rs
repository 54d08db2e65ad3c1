//! Makes claims keep to the [`Ties`].
//!
//! While claims are weighed, one node stands for each tied op. So whatever happens to it happens to all of them.

use std::sync::Arc;

use depute_ir::NodeId;
use hashbrown::{HashMap, HashSet};

use super::Claims;
use crate::tags::Group;
use crate::ties::{Follows, LooseConversion, TiedOp, Ties, can_lead};
use crate::{Backend, Reason};

impl Claims<'_> {
    /// Moves the claims on each tied op's nodes to its first head, which is refused if any of them is.
    pub(super) fn collapse_ops(&mut self, ties: &Ties, backend: &dyn Backend) {
        if ties.ops.is_empty() {
            return;
        }
        let claimed = self.claimed();
        let mut stand_ins = HashMap::new();
        for op in &ties.ops {
            let head = op.heads[0];
            stand_ins.extend(op.nodes.iter().map(|id| (*id, head)));
            let is_selected = |id: &NodeId| claimed[id.index()] && !self.passed_over.contains(id);
            if !op.heads.iter().any(is_selected) {
                self.reasons[head.index()].get_or_insert(Reason::NotSelected(String::new()));
                continue;
            }
            op.nodes.iter().for_each(|id| self.take_along(*id));
            self.ask_as_a_whole(op, backend);
            self.ask_about_all(&op.nodes, backend);
        }
        for list in self.tags.groups.iter_mut().map(|group| &mut group.nodes).chain([&mut self.tags.singles]) {
            list.iter_mut().for_each(|id| *id = *stand_ins.get(id).unwrap_or(id));
        }
    }

    /// Claims all the nodes of each tied op whose head is still claimed, and gives the others a reason.
    pub(super) fn restore_ops(&mut self, ties: &Ties) {
        if ties.ops.is_empty() {
            return;
        }
        let claimed = self.claimed();
        // A claim that outlived the op's group would tear the op apart.
        let heads: HashSet<NodeId> = ties.ops.iter().map(|op| op.heads[0]).collect();
        self.tags.singles.retain(|id| !heads.contains(id));
        for op in &ties.ops {
            let head = op.heads[0];
            if claimed[head.index()] {
                self.tags.groups.push(Group { nodes: op.nodes.clone(), alone: op.alone });
                continue;
            }
            let of_others = match self.reasons[head.index()].clone() {
                Some(reason @ Reason::NotSelected(_)) if op.is_own_group => {
                    Some(Reason::GroupBroken { by: self.graph.node(head).name.clone(), reason: Arc::new(reason) })
                }
                reason => reason,
            };
            for id in &op.nodes {
                if self.reasons[id.index()].is_none() {
                    self.reasons[id.index()].clone_from(&of_others);
                }
            }
        }
    }

    /// Claims each loose conversion whose leader is claimed, and drops the claims on the others.
    pub(super) fn place_conversions(&mut self, ties: &Ties, backend: &dyn Backend) {
        if ties.conversions.is_empty() {
            return;
        }
        let mut claimed = self.claimed();
        let kept_apart: HashSet<NodeId> = self.tags.kept_apart.iter().copied().collect();
        let groups =
            self.tags.groups.iter().filter(|group| !matches!(&group.nodes[..], [only] if kept_apart.contains(only)));
        let grouped: HashSet<NodeId> = groups.flat_map(|group| &group.nodes).copied().collect();
        let mut placed = HashSet::new();
        let mut groups = Vec::new();
        for conversion in &ties.conversions {
            // A partitioner that has put it in a group has chosen its place.
            if conversion.nodes.iter().any(|id| grouped.contains(id)) {
                continue;
            }
            let is_taken = self.takes(conversion, &claimed, backend);
            conversion.nodes.iter().for_each(|id| claimed[id.index()] = is_taken);
            placed.extend(conversion.nodes.iter().copied());
            if is_taken {
                // A tie to one of several neighbours could close a cycle through another.
                let neighbours = &conversion.neighbours;
                let leader = neighbours.first().filter(|only| neighbours.len() == 1 && claimed[only.index()]);
                groups.push(Group { nodes: conversion.nodes.iter().chain(leader).copied().collect(), alone: false });
            }
        }
        self.tags.singles.retain(|id| !placed.contains(id));
        self.tags.groups.retain(|group| group.nodes.iter().all(|id| claimed[id.index()]));
        self.tags.groups.extend(groups);
    }

    fn takes(&mut self, conversion: &LooseConversion, claimed: &[bool], backend: &dyn Backend) -> bool {
        let LooseConversion { nodes, follows, neighbours } = conversion;
        let leaders: Vec<&NodeId> = neighbours.iter().filter(|id| can_lead(self.graph.node(**id))).collect();
        if !leaders.is_empty() && !leaders.iter().any(|id| claimed[id.index()]) {
            let is_wanted = |id: &&NodeId| claimed[id.index()];
            for id in nodes.iter().filter(is_wanted) {
                let why = "it stays with the op next to it, so that integers cross the boundary";
                self.reasons[id.index()] = Some(Reason::NotSelected(why.into()));
            }
            return false;
        }
        let needs_own_claim = leaders.is_empty() || *follows == Follows::ReadersIfClaimed;
        if needs_own_claim && !nodes.iter().any(|id| claimed[id.index()]) {
            return false;
        }
        nodes.iter().for_each(|id| self.take_along(*id));
        self.ask_about_all(nodes, backend)
    }

    fn take_along(&mut self, id: NodeId) {
        if self.passed_over.remove(&id) {
            self.reasons[id.index()] = None;
        }
    }

    fn ask_as_a_whole(&mut self, op: &TiedOp, backend: &dyn Backend) {
        for whole in &op.quantized {
            let Some(verdict) = backend.supports_quantized(self.graph, whole) else { continue };
            self.verdicts.judged_whole.extend(&whole.nodes);
            match verdict {
                Ok(()) => self.verdicts.judged_whole.extend(&whole.shared_nodes),
                Err(why) => _ = self.reasons[whole.op.index()].get_or_insert(Reason::Declined(why.to_string())),
            }
        }
    }

    /// Whether all of these can be taken. If one cannot, that becomes the reason for the others.
    fn ask_about_all(&mut self, nodes: &[NodeId], backend: &dyn Backend) -> bool {
        nodes.iter().for_each(|id| self.ask(backend, *id));
        let culprit = nodes.iter().find_map(|id| Some((*id, self.reasons[id.index()].clone()?)));
        let Some((culprit, reason)) = culprit else { return true };
        let broken = Reason::GroupBroken { by: self.graph.node(culprit).name.clone(), reason: Arc::new(reason) };
        nodes.iter().for_each(|id| _ = self.reasons[id.index()].get_or_insert_with(|| broken.clone()));
        false
    }
}
