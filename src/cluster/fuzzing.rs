//! The fuzz target for the messages that a member can send on a link.

use super::protocol::{Dispatch, Hello, PeerMessage, decode, split_message};
use crate::fuzzing::{NOW, track};
use crate::model::capture::profile::{Proof, SourceProfile, Visibility};
use crate::model::correlate::tracker::ShardState;

/// The first byte says whether the broker is a log, and which part of a message the rest is.
pub fn message(bytes: &[u8]) {
    let [mode, rest @ ..] = bytes else { return };
    let proof = (mode & 1 == 1).then_some(Proof::Offsets);
    let profile = SourceProfile { proof, ..SourceProfile::new(Visibility::AllAddresses) };
    match mode >> 1 & 3 {
        0 => drop(decode::<Hello>(rest).map(|hello| hello.check_compatible(&hello))),
        1 => {
            let Some((_, body)) = split_message(rest) else { return };
            let Some(Dispatch { message: PeerMessage::Routed(inputs), .. }) = decode(body) else {
                return;
            };
            track(profile, true, |tracker| {
                for input in inputs {
                    tracker.handle_routed(input);
                }
            });
        }
        _ => {
            let Some(shard_state) = decode::<ShardState>(rest) else { return };
            track(profile, true, |tracker| {
                tracker.import_shards(shard_state, NOW);
                tracker.poll(NOW, &mut 1);
                tracker.export_shards(|_| (mode >> 1 & 1 == 1).then_some(0));
            });
        }
    }
}
