//! The tags and permissions that the agent needs, as `rabbitmqctl` commands.

use crate::config::RabbitConfig;
use crate::model::flow::Capture;
use crate::model::text::printable;

pub const REMEDY: &str =
    "grant that with `rabbitmqctl set_permissions`, as `brokerscope doctor --offline` shows";

/// One word for a POSIX shell.
pub fn quoted(text: &str) -> String {
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || "_-./@".contains(character);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", printable(text).replace('\'', r"'\''"))
    }
}

pub fn for_capture(cluster: &RabbitConfig, capture: Capture) -> String {
    let [user, manager] = [&cluster.nodes[0].login, &cluster.management[0].1]
        .map(|login| quoted(login.user.as_deref().unwrap_or_default()));
    let (tag, exchanges) = match capture {
        Capture::Sample => ("monitoring", "event"),
        Capture::Tap => ("administrator", "(event|trace)"),
    };
    let mut lines = vec![format!("rabbitmqctl set_user_tags {manager} {tag}")];
    for vhost in [&*cluster.vhost].into_iter().chain((cluster.vhost != "/").then_some("/")) {
        let (own, vhost) = (r"^brokerscope\.", quoted(vhost));
        lines.push(format!(r"rabbitmqctl set_permissions -p {vhost} {user} '{own}' '{own}' '{own}|^amq\.rabbitmq\.{exchanges}$'"));
    }
    if manager != user {
        lines.push(format!(
            "rabbitmqctl set_permissions -p {} {manager} '' '' ''",
            quoted(&cluster.vhost)
        ));
    }
    lines.push(r"# To repair a queue, add it to the last pattern (read), and ^amq\.default$ to the one before (write).".to_owned());
    lines.join("\n")
}
