//! Decodes the Java-serialized rows that the management operation `browse` returns over Core, into
//! the JSON that Jolokia gives for the same rows.
//!
//! This is not a general decoder. It keeps strings, boxed values, arrays, maps and the contents of
//! `CompositeData` and `TabularData`. Any other object becomes `null`, as does a back-reference to
//! an array or a map. Nesting and inheritance are limited to `MAX_DEPTH`.

use std::rc::Rc;

use serde_json::{Map, Value as Json};

use super::wire::{Reader, from_modified_utf8};
use super::{CoreError, Result};

const MAGIC: [u8; 4] = [0xac, 0xed, 0, 5];
const NULL: u8 = 0x70;
const REFERENCE: u8 = 0x71;
const CLASS: u8 = 0x72;
const OBJECT: u8 = 0x73;
const STRING: u8 = 0x74;
const ARRAY: u8 = 0x75;
const BLOCK: u8 = 0x77;
const END_OF_BLOCKS: u8 = 0x78;
const LONG_BLOCK: u8 = 0x7a;
const LONG_STRING: u8 = 0x7c;
const FIRST_HANDLE: usize = 0x7e_0000;
/// The class flag `SC_WRITE_METHOD`: the class writes more data after its fields.
const WRITES_MORE: u8 = 0x01;
const MAX_DEPTH: usize = 48;
const UNKNOWN: CoreError = CoreError::Malformed("a Java object of an unknown form");

struct Class {
    name: String,
    flags: u8,
    /// Each field's type letter and name.
    fields: Vec<(u8, String)>,
    parent: Option<Rc<Class>>,
    ancestors: usize,
}

/// The target of a later back-reference. The only objects that a row shares are strings and
/// numbers.
enum Handle {
    Class(Rc<Class>),
    Value(Json),
}

struct Stream<'a> {
    reader: Reader<'a>,
    handles: Vec<Handle>,
}

pub fn read(bytes: &[u8]) -> Result<Json> {
    let reader = Reader(bytes.strip_prefix(&MAGIC).ok_or(UNKNOWN)?);
    Stream { reader, handles: Vec::new() }.value(0)
}

impl Stream<'_> {
    fn byte(&mut self) -> Result<u8> {
        self.reader.array().map(u8::from_be_bytes)
    }

    fn name(&mut self) -> Result<String> {
        let length = self.reader.array().map(u16::from_be_bytes)?;
        self.reader.take(length.into()).map(from_modified_utf8)
    }

    fn new_handle(&mut self) -> usize {
        self.handles.push(Handle::Value(Json::Null));
        self.handles.len() - 1
    }

    fn reference(&mut self) -> Result<&Handle> {
        let index = self.reader.length()?.checked_sub(FIRST_HANDLE).ok_or(UNKNOWN)?;
        self.handles.get(index).ok_or(UNKNOWN)
    }

    fn value(&mut self, depth: usize) -> Result<Json> {
        let (handle, value) = match self.byte()? {
            _ if depth > MAX_DEPTH => return Err(UNKNOWN),
            NULL => return Ok(Json::Null),
            REFERENCE => match self.reference()? {
                Handle::Value(value) => return Ok(value.clone()),
                Handle::Class(_) => return Err(UNKNOWN),
            },
            STRING => (self.new_handle(), self.name()?.into()),
            LONG_STRING => {
                let length = self.reader.i64()?.try_into().map_err(|_| UNKNOWN)?;
                (self.new_handle(), from_modified_utf8(self.reader.take(length)?).into())
            }
            ARRAY => {
                let class = self.class(depth + 1)?.ok_or(UNKNOWN)?;
                let letter = *class.name.as_bytes().get(1).ok_or(UNKNOWN)?;
                let handle = self.new_handle();
                let items = (0..self.reader.length()?).map(|_| self.field(letter, depth + 1));
                (handle, items.collect::<Result<_>>()?)
            }
            OBJECT => {
                let class = self.class(depth + 1)?.ok_or(UNKNOWN)?;
                (self.new_handle(), self.object(&class, depth + 1)?)
            }
            _ => return Err(UNKNOWN),
        };
        if !value.is_object() && !value.is_array() {
            self.handles[handle] = Handle::Value(value.clone());
        }
        Ok(value)
    }

    fn class(&mut self, depth: usize) -> Result<Option<Rc<Class>>> {
        match self.byte()? {
            NULL => return Ok(None),
            REFERENCE => match self.reference()? {
                Handle::Class(class) => return Ok(Some(class.clone())),
                Handle::Value(_) => return Err(UNKNOWN),
            },
            CLASS if depth <= MAX_DEPTH => {}
            _ => return Err(UNKNOWN),
        }

        let name = self.name()?;
        let _version = self.reader.i64()?;
        let handle = self.new_handle();
        let flags = self.byte()?;
        let mut fields = Vec::new();
        for _ in 0..self.reader.array().map(u16::from_be_bytes)? {
            let letter = self.byte()?;
            fields.push((letter, self.name()?));
            if matches!(letter, b'L' | b'[') {
                let _class_name = self.value(depth + 1)?;
            }
        }
        self.written_objects(depth + 1)?;

        let parent = self.class(depth + 1)?;
        let ancestors = parent.as_ref().map_or(0, |parent| parent.ancestors + 1);
        if ancestors > MAX_DEPTH {
            return Err(UNKNOWN);
        }
        let class = Rc::new(Class { name, flags, fields, parent, ancestors });
        self.handles[handle] = Handle::Class(class.clone());
        Ok(Some(class))
    }

    fn field(&mut self, letter: u8, depth: usize) -> Result<Json> {
        let reader = &mut self.reader;
        Ok(match letter {
            b'Z' => reader.bool()?.into(),
            b'B' => reader.i8()?.into(),
            b'S' => reader.array().map(i16::from_be_bytes)?.into(),
            b'C' => reader.array().map(u16::from_be_bytes)?.into(),
            b'I' => reader.i32()?.into(),
            b'J' => reader.i64()?.into(),
            b'F' => reader.array().map(f32::from_be_bytes)?.into(),
            b'D' => reader.array().map(f64::from_be_bytes)?.into(),
            _ => self.value(depth)?,
        })
    }

    /// The objects that a class writes after its fields, such as a map's keys and values.
    fn written_objects(&mut self, depth: usize) -> Result<Vec<Json>> {
        let mut objects = Vec::new();
        loop {
            let tag = self.reader.0.first().copied();
            if !matches!(tag, Some(END_OF_BLOCKS | BLOCK | LONG_BLOCK)) {
                objects.push(self.value(depth)?);
                continue;
            }
            let length = match self.byte()? {
                BLOCK => self.byte()?.into(),
                LONG_BLOCK => self.reader.length()?,
                _ => return Ok(objects),
            };
            self.reader.take(length)?;
        }
    }

    fn object(&mut self, class: &Class, depth: usize) -> Result<Json> {
        let lineage: Vec<&Class> =
            std::iter::successors(Some(class), |class| class.parent.as_deref()).collect();
        let mut kept = Json::Null;
        let mut written = Vec::new();
        for class in lineage.into_iter().rev() {
            for (letter, name) in &class.fields {
                let value = self.field(*letter, depth)?;
                // These fields hold the contents of a boxed number, a CompositeData and a
                // TabularData. The fields that describe their types are not needed.
                if matches!(name.as_str(), "value" | "contents" | "dataMap") {
                    kept = value;
                }
            }
            if class.flags & WRITES_MORE != 0 {
                written.extend(self.written_objects(depth)?);
            }
        }

        if !class.name.ends_with("Map") {
            return Ok(kept);
        }
        let mut map = Map::new();
        let mut written = written.into_iter();
        while let (Some(key), Some(mut value)) = (written.next(), written.next()) {
            if let Json::String(key) = key {
                map.insert(key, value);
            } else if let Some(key) = value["key"].as_str().map(str::to_owned) {
                // A TabularData row: its map key is a list, and the row itself holds the real key.
                map.insert(key, value["value"].take());
            }
        }
        Ok(map.into())
    }
}
