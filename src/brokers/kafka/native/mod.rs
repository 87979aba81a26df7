//! The calls of librdkafka that the rdkafka crate does not wrap. All our raw pointers are here.

mod admin;
mod feed;
mod groups;
mod token;

use std::ffi::{CStr, c_char};

pub use self::admin::{Offsets, TopicPartition, Watermark};
pub use self::feed::{Feed, Fetched};
pub use self::groups::Group;
pub use self::token::{NativeClient, set_token};

/// # Safety
/// `text` is null, or a C string that lives for `'a`.
unsafe fn bytes_of<'a>(text: *const c_char) -> &'a [u8] {
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// # Safety
/// `first` is null, or the first of `count` values that live for `'a`.
unsafe fn slice_of<'a, T>(first: *const T, count: usize) -> Option<&'a [T]> {
    (!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) })
}
