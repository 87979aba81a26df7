//! Reads the values of a field table.

use lapin::types::{AMQPValue, FieldTable};

use crate::model::conventions::{HeaderValue, Headers};

pub fn bytes_of(value: &AMQPValue) -> Option<&[u8]> {
    match value {
        AMQPValue::LongString(text) => Some(text.as_bytes()),
        AMQPValue::ShortString(text) => Some(text.as_str().as_bytes()),
        AMQPValue::ByteArray(bytes) => Some(bytes.as_slice()),
        _ => None,
    }
}

pub fn text_of(value: &AMQPValue) -> Option<&str> {
    std::str::from_utf8(bytes_of(value)?).ok()
}

pub fn number_of(value: &AMQPValue) -> Option<i64> {
    Some(match *value {
        AMQPValue::ShortShortInt(number) => number.into(),
        AMQPValue::ShortShortUInt(number) => number.into(),
        AMQPValue::ShortInt(number) => number.into(),
        AMQPValue::ShortUInt(number) => number.into(),
        AMQPValue::LongInt(number) => number.into(),
        AMQPValue::LongUInt(number) => number.into(),
        AMQPValue::LongLongInt(number) => number,
        AMQPValue::Timestamp(number) => number.try_into().ok()?,
        _ => return None,
    })
}

pub fn text<'a>(table: &'a FieldTable, key: &str) -> Option<&'a str> {
    text_of(table.inner().get(key)?)
}

pub fn number(table: &FieldTable, key: &str) -> Option<i64> {
    number_of(table.inner().get(key)?)
}

pub fn table<'a>(table: &'a FieldTable, key: &str) -> Option<&'a FieldTable> {
    table.inner().get(key)?.as_field_table()
}

pub fn list<'a>(table: &'a FieldTable, key: &str) -> &'a [AMQPValue] {
    table.inner().get(key).and_then(AMQPValue::as_array).map_or(&[], |array| array.as_slice())
}

fn header_value(value: &AMQPValue) -> HeaderValue<'_> {
    match value {
        AMQPValue::FieldTable(table) => HeaderValue::Table(table),
        AMQPValue::Boolean(flag) => HeaderValue::Flag(*flag),
        _ => bytes_of(value)
            .map(HeaderValue::Bytes)
            .or_else(|| number_of(value).map(HeaderValue::Number))
            .unwrap_or(HeaderValue::Other),
    }
}

impl Headers for FieldTable {
    fn get(&self, name: &str) -> Option<HeaderValue<'_>> {
        self.inner().get(name).map(header_value)
    }

    fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a str, HeaderValue<'a>)) {
        for (name, value) in self {
            visit(name.as_str(), header_value(value));
        }
    }

    fn items(&self, name: &str) -> Vec<HeaderValue<'_>> {
        list(self, name).iter().map(header_value).collect()
    }
}
