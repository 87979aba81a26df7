//! The names of the exchanges and queues that repairs leave on the broker.

use super::OWN_PREFIX;
use crate::model::Name;
use crate::model::ids::hash;

pub const REPLAY_PREFIX: &str = "brokerscope.replay.";
pub const HOLDING_PREFIX: &str = "brokerscope.holding.";
/// The longest name. The firehose adds a prefix to a name to make a routing key, which also has at
/// most 255 bytes.
const LONGEST: usize = 240;

/// The fanout exchange that leads to this queue alone.
pub fn replay_exchange(queue: &str) -> Name {
    prefixed(REPLAY_PREFIX, queue)
}

/// The name of the queue that takes the messages that cannot be requeued on `queue`.
pub fn holding_queue(queue: &str) -> Name {
    prefixed(HOLDING_PREFIX, queue)
}

/// Whether a queue or exchange is ours and carries no application's messages.
pub fn is_internal(name: &str) -> bool {
    name.starts_with(OWN_PREFIX)
        && !name.starts_with(REPLAY_PREFIX)
        && !name.starts_with(HOLDING_PREFIX)
}

fn prefixed(prefix: &str, queue: &str) -> Name {
    let name = format!("{prefix}{queue}");
    if name.len() <= LONGEST {
        return name.into();
    }
    let suffix = format!(".{:016x}", hash(0, queue.as_bytes()));
    format!("{}{suffix}", &name[..name.floor_char_boundary(LONGEST - suffix.len())]).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_are_shortened_and_stay_apart() {
        assert_eq!(&*holding_queue("orders.dlq"), "brokerscope.holding.orders.dlq");
        let [one, other] = ["a", "b"].map(|end| replay_exchange(&("é".repeat(127) + end)));
        assert!(one != other && one.len() <= LONGEST && !is_internal(&one));
    }
}
