//! Which AMQP messages the broker may be asked to convert for a Core consumer of ours.
//!
//! To convert a large message, the broker reads all of it into its heap. A nested body, or a uuid
//! or timestamp property, fails the conversion: the broker logs two stack traces, and then closes
//! the consumer or stalls the browser. Filters are tested before the conversion, so every Core
//! consumer of application messages uses a filter from this module.

/// Matches AMQP messages. The broker gives every AMQP message a `JMSXGroupSeq`, and keeps a Core
/// message's under another name. An application could still set that property, so large Core
/// messages are excluded explicitly.
pub const IS_AMQP: &str = "(JMSXGroupSeq IS NOT NULL AND (AMQSize = 0 OR _AMQ_LARGE_SIZE IS NULL))";
/// Only a large AMQP message gives its size as 0.
pub const IS_LARGE_AMQP: &str = "(AMQSize = 0)";
/// The annotation by which JMS clients tell the kind of a message.
pub const JMS_TYPE: &str = "x-opt-jms-msg-type";
/// The [`JMS_TYPE`] codes for no body, bytes and text. Some clients nest values in the other kinds.
pub const FLAT_JMS_TYPES: [i64; 3] = [0, 3, 5];

/// The AMQP messages that go through the conversion. Large ones never do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conversion {
    None,
    /// Small messages from JMS clients, whose API has no type that Core lacks.
    Jms,
    AllSmall,
}

impl Conversion {
    /// A filter for the AMQP messages that are converted.
    pub fn converted(self) -> String {
        match self {
            Self::None => "(FALSE)".to_owned(),
            Self::Jms => {
                let kind = format!("\"m.{JMS_TYPE}\"");
                let kinds = FLAT_JMS_TYPES.map(|code| format!("{kind} = {code}")).join(" OR ");
                format!("({IS_AMQP} AND AMQSize > 0 AND {kind} IS NOT NULL AND ({kinds}))")
            }
            Self::AllSmall => format!("({IS_AMQP} AND AMQSize > 0)"),
        }
    }

    /// A filter for every message that a Core consumer may be given.
    pub fn over_core(self) -> String {
        format!("(NOT {IS_AMQP} OR {})", self.converted())
    }

    /// A filter for the AMQP messages that are not converted.
    pub fn not_over_core(self) -> String {
        format!("({IS_AMQP} AND NOT {})", self.converted())
    }

    /// Whether a small AMQP message with this value of [`JMS_TYPE`] is converted.
    pub fn covers(self, jms_type: Option<i64>) -> bool {
        match self {
            Self::None => false,
            Self::Jms => jms_type.is_some_and(|code| FLAT_JMS_TYPES.contains(&code)),
            Self::AllSmall => true,
        }
    }

    /// The next stricter level, to use once a conversion has failed.
    pub fn stricter(self) -> Self {
        if self == Self::AllSmall { Self::Jms } else { Self::None }
    }
}
