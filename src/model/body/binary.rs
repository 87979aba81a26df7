//! What can be told of a binary body from its bytes alone.

use std::fmt::Write;

use crate::model::conventions::body::{java_class, pickle_class};

/// A shorter run of printable characters is more likely chance than text.
const SHORTEST_STRING: usize = 4;
const JAVA_STREAM: &[u8] = b"\xac\xed\x00\x05";
const SIGNATURES: [(&[u8], &str); 8] = [
    (b"Obj\x01", "an Avro container file"),
    (b"PK\x03\x04", "a zip archive"),
    (b"%PDF-", "a PDF document"),
    (b"\x89PNG", "a PNG image"),
    (b"\xff\xd8\xff", "a JPEG image"),
    (b"BZh", "bzip2 data"),
    (b"\x04\x22\x4d\x18", "LZ4 data"),
    (b"\x00\x01\x00\x00\x00\xff\xff\xff\xff", "a serialised .NET object"),
];

pub fn guess_format(bytes: &[u8]) -> Option<String> {
    let of_class = |class: Option<&str>| class.map(|it| format!(" of the class {it}"));
    // Artemis puts a length before the stream of an object message.
    let mut starts = [Some(bytes), bytes.get(4..)].into_iter().flatten();
    if let Some(stream) = starts.find(|start| start.starts_with(JAVA_STREAM)) {
        let class = of_class(java_class(stream)).unwrap_or_default();
        return Some(format!("a serialised Java object{class}"));
    }
    let signed = SIGNATURES.iter().find(|(signature, _)| bytes.starts_with(signature));
    signed.map(|(_, name)| (*name).to_owned()).or_else(|| match bytes {
        [0x80, 2..=5, .., b'.'] => {
            Some(format!("a Python pickle{}", of_class(pickle_class(bytes)).unwrap_or_default()))
        }
        // A schema registry's serialisers start with a zero and the schema's id.
        [0, 0, high, middle, low, _, ..] if [high, middle, low] != [&0; 3] => {
            let schema = u32::from_be_bytes([0, *high, *middle, *low]);
            Some(format!("a record of schema {schema} in a schema registry"))
        }
        _ => None,
    })
}

/// The runs of printable characters, one on each line. Stops once the result is longer than `limit`.
pub fn strings(bytes: &[u8], limit: usize) -> String {
    let runs = bytes.utf8_chunks().flat_map(|chunk| chunk.valid().split(char::is_control));
    let mut lines = String::new();
    for run in runs.filter(|run| run.chars().nth(SHORTEST_STRING - 1).is_some()) {
        if lines.len() > limit {
            break;
        }
        lines.extend([if lines.is_empty() { "" } else { "\n" }, run]);
    }
    lines
}

pub fn hex_dump(bytes: &[u8]) -> String {
    let mut dump = String::new();
    for (row, bytes) in bytes.chunks(16).enumerate() {
        let hex: Vec<String> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let letter = |byte: &u8| if (b' '..=b'~').contains(byte) { char::from(*byte) } else { '.' };
        let letters: String = bytes.iter().map(letter).collect();
        let _ = writeln!(dump, "{:06x}  {:<47}  {letters}", row * 16, hex.join(" "));
    }
    dump
}
