//! What a member may say on a link, from any bytes.

use super::protocol::{Dispatch, Head, Hello, PeerMessage};
use crate::fuzzing::{NOW, track};
use crate::model::correlate::tracker::ShardState;

/// The first byte says whether the broker is a log, and which part of a message the rest is.
pub fn message(bytes: &[u8]) {
    let [mode, rest @ ..] = bytes else { return };
    let reads_log = mode & 1 == 1;
    match mode >> 1 & 3 {
        0 => drop(serde_json::from_slice::<Hello>(rest).map(|hello| hello.agree_with(&hello))),
        1 => {
            let Ok((_, body)) = postcard::take_from_bytes::<Head>(rest) else { return };
            let Ok(Dispatch { message: PeerMessage::Observations(all), .. }) =
                postcard::from_bytes(body)
            else {
                return;
            };
            track(reads_log, true, |tracker| all.into_iter().for_each(|it| tracker.handle(it)));
        }
        _ => {
            let Ok(shard_state) = postcard::from_bytes::<ShardState>(rest) else { return };
            track(reads_log, true, |tracker| {
                tracker.import_shards(shard_state, NOW);
                tracker.poll(NOW, &mut 1);
                tracker.export_shards(|_| (mode >> 1 & 1 == 1).then_some(0));
            });
        }
    }
}
