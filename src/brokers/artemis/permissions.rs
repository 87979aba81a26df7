//! The permissions that each part needs, as `broker.xml` spells them.

use crate::model::flow::Capture;

const ROLE: &str = "brokerscope";

pub struct Permissions {
    addresses: &'static str,
    permissions: &'static [&'static str],
}

pub const MANAGE: Permissions =
    Permissions { addresses: "activemq.management", permissions: &["manage"] };
pub const MANAGEMENT_REPLIES: Permissions = Permissions {
    addresses: "activemq.management.brokerscope.#",
    permissions: &["createAddress", "createNonDurableQueue", "consume", "send"],
};
pub const NOTIFICATIONS: Permissions = Permissions {
    addresses: "activemq.notifications",
    permissions: &["createNonDurableQueue", "deleteNonDurableQueue", "consume"],
};
pub const BROWSE: Permissions = Permissions { addresses: "#", permissions: &["browse"] };
pub const TAP: Permissions = Permissions {
    addresses: "brokerscope.tap.#",
    permissions: &["createNonDurableQueue", "consume", "send"],
};

impl Permissions {
    pub fn in_words(&self) -> String {
        format!("{} on {}", self.permissions.join(", "), self.addresses)
    }
}

pub fn as_xml(all: &[Permissions]) -> String {
    let mut lines = Vec::new();
    for Permissions { addresses, permissions } in all {
        lines.push(format!(r#"<security-setting match="{addresses}">"#));
        lines.extend(
            permissions.iter().map(|it| format!(r#"  <permission type="{it}" roles="{ROLE}"/>"#)),
        );
        lines.push("</security-setting>".to_owned());
    }
    lines.join("\n")
}

pub fn for_capture(capture: Capture) -> String {
    let all = [MANAGE, MANAGEMENT_REPLIES, NOTIFICATIONS, BROWSE, TAP];
    as_xml(&all[..all.len() - usize::from(capture != Capture::Tap)])
}
