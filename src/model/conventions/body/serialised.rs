//! Reads a class's name from the start of a serialised Java object or a Python pickle.
//!
//! Only the description of the class is read. No object is built, and no field's value is looked at.

use super::Unreadable;

/// The tags of Java's object serialisation stream.
const STREAM_HEADER: &[u8] = b"\xac\xed\x00\x05";
const NULL: u8 = 0x70;
const REFERENCE: u8 = 0x71;
const CLASS_DESCRIPTION: u8 = 0x72;
const OBJECT: u8 = 0x73;
const STRING: u8 = 0x74;
const END_OF_BLOCK: u8 = 0x78;
const PROXY_DESCRIPTION: u8 = 0x7d;

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8], Unreadable> {
        self.0.split_off(..length).ok_or(Unreadable)
    }

    fn byte(&mut self) -> Result<u8, Unreadable> {
        Ok(self.take(1)?[0])
    }

    fn short(&mut self) -> Result<usize, Unreadable> {
        Ok(u16::from_be_bytes([self.byte()?, self.byte()?]).into())
    }

    fn text(&mut self, length: usize) -> Result<&'a str, Unreadable> {
        std::str::from_utf8(self.take(length)?).map_err(|_| Unreadable)
    }

    fn java_text(&mut self) -> Result<&'a str, Unreadable> {
        let length = self.short()?;
        self.text(length)
    }

    /// Reads the start of a value. Returns the class of an object, and `None` for any other value.
    fn object_class(&mut self) -> Result<Option<&'a str>, Unreadable> {
        if self.byte()? != OBJECT {
            return Ok(None);
        }
        match self.byte()? {
            CLASS_DESCRIPTION => self.java_text().map(Some),
            PROXY_DESCRIPTION => Ok(None),
            _ => Err(Unreadable),
        }
    }

    /// Reads on from a class's name to that of its superclass, if it has a serialisable one.
    fn superclass(&mut self) -> Result<Option<&'a str>, Unreadable> {
        // The serial version and the flags.
        self.take(9)?;
        for _ in 0..self.short()? {
            let is_object = matches!(self.byte()?, b'L' | b'[');
            self.java_text()?;
            match is_object.then(|| self.byte()).transpose()? {
                None => {}
                Some(STRING) => _ = self.java_text()?,
                Some(REFERENCE) => _ = self.take(4)?,
                Some(_) => return Err(Unreadable),
            }
        }
        match self.take(2)? {
            [END_OF_BLOCK, CLASS_DESCRIPTION] => self.java_text().map(Some),
            [END_OF_BLOCK, NULL] => Ok(None),
            _ => Err(Unreadable),
        }
    }

    fn thrown_class(&mut self, class: &'a str) -> Result<Option<&'a str>, Unreadable> {
        let mut ancestor = Some(class);
        while ancestor.is_some_and(|name| name != "java.lang.Throwable") {
            ancestor = self.superclass()?;
        }
        Ok(ancestor.map(|_| class))
    }
}

pub fn java_class(body: &[u8]) -> Option<&str> {
    Cursor(body.strip_prefix(STREAM_HEADER)?).object_class().ok()?
}

pub fn java_exception(body: &[u8]) -> Result<Option<&str>, Unreadable> {
    let mut cursor = Cursor(body.strip_prefix(STREAM_HEADER).ok_or(Unreadable)?);
    let Some(class) = cursor.object_class()? else { return Ok(None) };
    if class.ends_with(".DefaultExchangeHolder") {
        // Camel's transferExchange puts any exception behind values that would have to be parsed.
        return Err(Unreadable);
    } else if !class.ends_with(".RemoteInvocationResult") {
        return cursor.thrown_class(class);
    }
    // The first field of Spring's wrapper is the exception. A listener sends the wrapper for
    // nothing else, so it means an error even if the rest cannot be read.
    let wrapped = cursor.superclass().and_then(|_| cursor.object_class());
    Ok(wrapped.unwrap_or(Some("")))
}

/// The name of the class, without its module, if the pickle starts by naming one.
pub fn pickle_class(body: &[u8]) -> Option<&str> {
    const SHORT_TEXT: u8 = 0x8c;
    const MEMOIZE: u8 = 0x94;
    const STACK_GLOBAL: u8 = 0x93;
    match body {
        // Protocols 2 and 3: `c`, then a line each for the module and the class.
        [0x80, 2 | 3, b'c', lines @ ..] => {
            std::str::from_utf8(lines.split(|byte| *byte == b'\n').nth(1)?).ok()
        }
        // From protocol 4: a frame's length, then the two names as strings.
        [0x80, _, 0x95, framed @ ..] => {
            let mut cursor = Cursor(framed.get(8..)?);
            let mut name = || {
                let &[SHORT_TEXT, length] = cursor.take(2).ok()? else { return None };
                let text = cursor.text(length.into()).ok()?;
                (cursor.byte() == Ok(MEMOIZE)).then_some(text)
            };
            let (_module, class) = (name()?, name()?);
            (cursor.byte() == Ok(STACK_GLOBAL)).then_some(class)
        }
        _ => None,
    }
}
