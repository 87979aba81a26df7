//! The fields and properties of an OpenWire message.

use crate::model::Name;
use crate::protocols::core::message::Kind;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fields {
    /// `None` for a message with no body.
    pub kind: Option<Kind>,
    pub destination: Option<Destination>,
    pub message_id: Option<Name>,
    pub correlation_id: Option<Name>,
    pub reply_to: Option<Destination>,
    pub timestamp: i64,
    pub expiration: i64,
    pub priority: u8,
    pub is_compressed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub name: Name,
    pub is_topic: bool,
    pub is_temporary: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Bytes(&'a [u8]),
    /// In Java's modified UTF-8.
    Text(&'a [u8]),
}

/// The properties in a marshalled map. They end at one that is a map or a list, which JMS does not
/// allow and Artemis does not pass on.
pub fn properties(mut map: &[u8]) -> impl Iterator<Item = (&[u8], Value<'_>)> {
    let count = number::<4>(&mut map).unwrap_or(0);
    (0..count).map_while(move |_| Some((sized::<2>(&mut map)?, value(&mut map)?)))
}

fn value<'a>(bytes: &mut &'a [u8]) -> Option<Value<'a>> {
    Some(match number::<1>(bytes)? {
        0 => Value::Null,
        1 => Value::Boolean(number::<1>(bytes)? != 0),
        2 => Value::Integer((number::<1>(bytes)? as i8).into()),
        3 | 4 => Value::Integer((number::<2>(bytes)? as i16).into()),
        5 => Value::Integer((number::<4>(bytes)? as i32).into()),
        6 => Value::Integer(number::<8>(bytes)? as i64),
        7 => Value::Float(f64::from_bits(number::<8>(bytes)?)),
        8 => Value::Float(f32::from_bits(number::<4>(bytes)? as u32).into()),
        9 => Value::Text(sized::<2>(bytes)?),
        10 => Value::Bytes(sized::<4>(bytes)?),
        13 => Value::Text(sized::<4>(bytes)?),
        _ => return None,
    })
}

fn number<const N: usize>(bytes: &mut &[u8]) -> Option<u64> {
    Some(bytes.split_off(..N)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
}

fn sized<'a, const N: usize>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = number::<N>(bytes)?;
    bytes.split_off(..length as usize)
}
