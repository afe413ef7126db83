//! The phase between hosts: a flat plan whose ranks are hosts, turned into steps for a stripe's owners.

use super::{Participant, stripes::Stripes};
use crate::plan::{Form, Form::*, Place, Place::*, Plan, Step, Value};
use crate::{Collective, Topology};
use std::collections::BTreeMap;

/// This host's plan among the hosts, if the algorithm between them serves this collective.
pub fn plan(collective: Collective, me: Participant) -> Option<Plan> {
    let hosts = Topology::new(0..me.topology.hosts().len());
    let flat_participant =
        Participant::new(&hosts, me.topology.host_of(me.rank), me.topology.host_of(me.root));
    me.between.plan(collective, flat_participant)
}

/// Adds this rank's share of `flat`, with the two places given for that plan's input and output.
pub fn embed(plan: &mut Plan, flat: &Plan, stripes: &Stripes, [input, output]: [Place; 2]) {
    let owned = stripes.owned_by(stripes.me.rank);
    let place = |place| match place {
        Input => input,
        Output => output,
        other => other,
    };
    // A host's contribution is already a sum.
    let form = |form| if form == Raw { Partial } else { form };
    for step in &flat.steps {
        let mut step = Step {
            sources: step.sources.iter().map(|from| place(from.place).holding(form(from.form))).collect(),
            result: form(step.result),
            destinations: step.destinations.iter().copied().map(place).collect(),
            ..step.clone()
        };
        if step.is_copy() && step.senders().next().is_none() {
            step.destinations.retain(|&to| to != step.sources[0].place);
        }
        // Where hosts are uneven, a rank's stripes have several owners on another host. Each gets one message
        // for all that the two share, which keeps the flat plan's rounds and its use of the queues.
        for step in if owned.len() > 1 { with_one_peer_each(step) } else { vec![step] } {
            let mut by_owner = BTreeMap::<_, Vec<_>>::new();
            for &stripe in &owned {
                let owner =
                    step.senders().chain(step.receivers()).next().map(|host| stripes.owner(host, stripe));
                by_owner.entry(owner).or_default().push(stripe);
            }
            by_owner.values().for_each(|shared| add(plan, &step, stripes, shared));
        }
    }
}

/// Adds `step` for some stripes, which have the same owners on all hosts that it names.
fn add(plan: &mut Plan, step: &Step, stripes: &Stripes, shared: &[usize]) {
    let owner = |place: Place| place.peer().map_or(place, |host| Peer(stripes.owner(host, shared[0])));
    let blocks = stripes.blocks(shared, &step.blocks);
    if blocks.count() > 0 && !step.destinations.is_empty() {
        let sources = step.sources.iter().map(|from| owner(from.place).holding(from.form));
        plan.stage = step.stage;
        plan.reduce(blocks, sources, step.result, step.destinations.iter().copied().map(owner));
    }
}

/// The same work as steps that each receive from one peer, or send to one, at most.
fn with_one_peer_each(step: Step) -> Vec<Step> {
    let (mut steps, is_local) = (Vec::new(), |place: &Place| place.peer().is_none());
    let mut add = |sources: Vec<Value>, result: Form, destinations: Vec<Place>| {
        steps.push(Step { stage: step.stage, blocks: step.blocks.clone(), sources, result, destinations });
    };
    let (mut kept, sent): (Vec<_>, Vec<_>) = step.destinations.iter().copied().partition(is_local);
    let mut sources = step.sources.clone();
    let result = if step.is_copy() && is_local(&sources[0].place) {
        sources[0]
    } else {
        // The running total takes the place of this rank's own part, which must be in it by then.
        if let Some(own) = sources.iter().position(|from| is_local(&from.place)).filter(|&own| own > 1) {
            sources[..=own].rotate_right(1);
        }
        while sources.len() > 2 {
            add(sources.splice(..2, [Scratch.partial()]).collect(), Partial, vec![Scratch]);
        }
        kept.extend(kept.is_empty().then_some(Scratch));
        kept[0].holding(step.result)
    };
    add(sources, step.result, kept);
    sent.into_iter().for_each(|peer| add(vec![result], step.result, vec![peer]));
    steps
}
