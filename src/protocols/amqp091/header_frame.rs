//! Reads the properties in a header frame.

use lapin::types::FieldTable;
use lapin::types::parsing::parse_field_table;

use super::properties::Properties;
use super::rewriter::parsable_table;
use crate::protocols::traffic::framer::{Fault, Fields, Parsed};

/// Calls `read` with the properties that `encoded` holds, from their flags on. Short strings are
/// read in place, so that an id may have any bytes.
pub fn with_properties<T>(mut encoded: &[u8], read: impl FnOnce(Properties) -> T) -> Parsed<T> {
    let flags = encoded.next_u16()?;
    let mut present = (0..u16::BITS).map(|bit| flags & (0x8000 >> bit) != 0);
    let mut next = |size: Size| {
        let whole = encoded;
        let value = match size {
            _ if present.next() != Some(true) => return Ok(None),
            Size::Fixed(length) => encoded.next_bytes(length)?,
            Size::Short => encoded.next_u8().and_then(|it| encoded.next_bytes(it.into()))?,
            Size::Table => &whole[..4 + encoded.next_sized()?.len()],
        };
        Ok::<_, Fault>(Some(value))
    };

    let content_type = text(next(Size::Short)?);
    let content_encoding = text(next(Size::Short)?);
    let headers = next(Size::Table)?.map(table).transpose()?;
    let _delivery_mode = next(Size::Fixed(1))?;
    let priority = next(Size::Fixed(1))?.map(|byte| byte[0].into());
    let correlation_id = next(Size::Short)?;
    let reply_to = text(next(Size::Short)?);
    let expiration = text(next(Size::Short)?);
    let message_id = next(Size::Short)?;
    let _timestamp = next(Size::Fixed(8))?;
    let kind = text(next(Size::Short)?);
    let _user_id = next(Size::Short)?;
    let app_id = text(next(Size::Short)?);
    let properties = Properties {
        message_id,
        correlation_id,
        reply_to,
        expiration,
        headers: headers.as_ref(),
        kind,
        content_type,
        content_encoding,
        app_id,
        priority,
        ..Properties::default()
    };
    Ok(read(properties.normalized()))
}

enum Size {
    Fixed(usize),
    Short,
    Table,
}

fn text(bytes: Option<&[u8]>) -> Option<&str> {
    std::str::from_utf8(bytes?).ok()
}

/// The parser refuses a name that is not UTF-8, and deep nesting. The broker takes both.
fn table(encoded: &[u8]) -> Parsed<FieldTable> {
    let parse = |bytes: &[u8]| parse_field_table(bytes).ok().map(|(_, table)| table);
    parse(encoded).or_else(|| parse(&parsable_table(encoded)?)).ok_or(Fault::Invalid)
}
