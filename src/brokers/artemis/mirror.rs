//! Notices an AMQP mirror that would carry our own traffic to another broker.

use std::time::Duration;

use super::connection::Link;
use super::control::Control;
use super::listing;
use crate::protocols::core::packet::{Outgoing, TemporaryQueue};
use crate::protocols::core::{self, message};

/// The start of the name of each mirror's store-and-forward queue.
const QUEUE_PREFIX: &str = "$ACTIVEMQ_ARTEMIS_MIRROR_";
/// From this version a mirror leaves out temporary queues, which all of ours are.
const SKIPS_TEMPORARY: [u32; 2] = [2, 54];
/// The sizes of the probe bursts. The busier a mirror, the larger a burst must be to stand out.
const BURSTS: [u64; 4] = [3, 30, 300, 3_000];
/// How far a mirror's counter can trail the broker's answer to a send. The mirror's other traffic
/// is measured over a period of the same length.
const COUNTER_LAG: Duration = Duration::from_millis(300);
pub const ADDRESS_FILTER: &str = r#"address-filter="!brokerscope.,!activemq.notifications""#;

/// The mirrors that would take our messages unless a filter excludes them. Each comes as its broker
/// connection's name and the total number of messages that it has taken.
pub async fn list(control: &Control) -> core::Result<Vec<(String, u64)>> {
    if control.is_at_least(SKIPS_TEMPORARY) {
        return Ok(Vec::new());
    }
    let queues = listing::queues_containing(control, QUEUE_PREFIX).await?;
    let mirrors = queues.iter().filter_map(|queue| {
        Some((queue.name.strip_prefix(QUEUE_PREFIX)?.to_owned(), queue.counters().added))
    });
    Ok(mirrors.collect())
}

/// The names of the mirrors that take what is sent to `address`, which must be our own.
///
/// Management does not show a mirror's address filter, so this sends a burst of messages. If a
/// mirror's counter grows by less than the burst, its filter excludes the address.
pub async fn taking(link: &Link, address: &str) -> core::Result<Vec<String>> {
    let mut suspects: Vec<String> = list(link).await?.into_iter().map(|(name, _)| name).collect();
    if suspects.is_empty() {
        return Ok(suspects);
    }

    let name = &format!("{address}.{}", uuid::Uuid::new_v4());
    let queue = TemporaryQueue { address, name, filter: None, is_multicast: true, ring_size: -1 };
    let _queue = link.browsing.subscribe(queue, 0).await?;
    let message = message::encode_text(address, "", &[]);

    for burst in BURSTS {
        let earlier = list(link).await?;
        tokio::time::sleep(COUNTER_LAG).await;
        let before = list(link).await?;
        let sends = (0..burst).map(|_| link.browsing.ask(Outgoing::Send { message: &message }));
        futures_util::future::try_join_all(sends.collect::<Vec<_>>()).await?;
        tokio::time::sleep(COUNTER_LAG).await;
        let after = list(link).await?;

        suspects.retain(|name| growth(name, &before, &after) >= burst);
        let stands_out = |name: &String| {
            burst > BURSTS[0] && growth(name, &earlier, &before).saturating_mul(10) < burst
        };
        if suspects.iter().all(stands_out) {
            break;
        }
    }
    Ok(suspects)
}

fn growth(name: &str, before: &[(String, u64)], after: &[(String, u64)]) -> u64 {
    let [before, after] = [before, after]
        .map(|mirrors| mirrors.iter().find(|it| it.0 == name).map_or(0, |(_, added)| *added));
    after.saturating_sub(before)
}
