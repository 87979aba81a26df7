use std::io::Write;

use bytes::BytesMut;
use proptest::prelude::*;

use crate::model::testing::seeded;
use crate::protocols::core::CoreError;
use crate::protocols::core::framing::{Decoder, Frame};
use crate::protocols::core::message::{MAX_BODY, Message, Value, encode_text};
use crate::protocols::core::packet::{Incoming, Outgoing, Part};
use crate::protocols::core::wire::{Reader, Writer};

const WITH_BODIES: i64 = 10;
const HEADERS_ONLY: i64 = 11;

fn frame(kind: i8, channel: i64, payload: &[u8]) -> Vec<u8> {
    Writer::default().length(payload.len() + 9).i8(kind).i64(channel).raw(payload).0
}

fn delivery(channel: i64, body: &str) -> Vec<u8> {
    let message = encode_text("orders", body, &[("colour", "grün")]);
    frame(75, channel, &Writer(message).i64(7).i32(1).0)
}

/// Decodes `stream` as it arrives in pieces, and also returns the most that was ever buffered.
fn decode_in_pieces(stream: &[u8], piece: usize) -> (Vec<Result<Frame, CoreError>>, usize) {
    let mut decoder = Decoder::default();
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    let mut most_buffered = 0;
    for piece in stream.chunks(piece) {
        buffer.extend_from_slice(piece);
        most_buffered = buffer.len().max(most_buffered);
        while let Some(outcome) = decoder.decode(&mut buffer).transpose() {
            frames.push(outcome);
            if frames.last().is_some_and(Result::is_err) {
                return (frames, most_buffered);
            }
        }
    }
    (frames, most_buffered)
}

fn message_of(frame: &Result<Frame, CoreError>) -> Option<&Message> {
    match &frame.as_ref().ok()?.packet {
        Incoming::Delivery { part: Part::Whole(message) | Part::LargeStart(message), .. } => {
            Some(message)
        }
        _ => None,
    }
}

#[test]
fn primitives_have_the_brokers_layout() {
    let hex = |text: &str| const_hex::decode(text.replace(' ', "")).unwrap();
    assert_eq!(Writer::default().text("ab").0, hex("00000004 6100 6200"));
    assert_eq!(Writer::default().string("ab").0, hex("00000002 0061 0062"));
    assert_eq!(
        Writer::default().string("aaaaaaaa😀").0,
        hex("0000000a 000e 6161616161616161 eda0bd edb880")
    );
    let ping = Outgoing::Ping { time_to_live_millis: 60_000 }.encode(0);
    assert_eq!(ping, hex("00000011 0A 0000000000000000 000000000000EA60"));
}

#[test]
fn a_large_body_is_never_held_where_only_headers_are_wanted() {
    let body = "x".repeat(1 << 20);
    let stream = [delivery(HEADERS_ONLY, &body), delivery(HEADERS_ONLY, "next")].concat();
    let (frames, most_buffered) = decode_in_pieces(&stream, 8_192);
    assert!(most_buffered < 16_384, "{most_buffered}");
    let large = message_of(&frames[0]).unwrap();
    assert_eq!(large.body, None);
    assert_eq!(large.property("colour").and_then(Value::text).as_deref(), Some("grün"));
    assert_eq!(
        frames.iter().map(|frame| frame.as_ref().unwrap().size).sum::<usize>(),
        stream.len()
    );
    assert_eq!(message_of(&frames[1]).unwrap().text(), Ok(Some("next".to_owned())));

    let (frames, _) = decode_in_pieces(&delivery(WITH_BODIES, &body), 8_192);
    assert_eq!(message_of(&frames[0]).unwrap().text(), Ok(Some(body)));
}

#[test]
fn other_protocols_are_recognised_from_their_first_bytes() {
    for greeting in [
        &b"HTTP/1.1 400"[..],
        b"SSH-2.0",
        b"AMQP\0\0\x09\x01",
        b"\x15\x03\x03\x00\x02\x02\x50",
        b"-ERR ",
    ] {
        let (frames, _) = decode_in_pieces(greeting, 1);
        assert!(matches!(frames[..], [Err(CoreError::Malformed(_))]), "{greeting:?}");
    }
}

#[test]
fn a_compression_bomb_is_refused() {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&vec![0; MAX_BODY + 1]).unwrap();
    let envelope = Writer::default().i64(1).absent(2).absent(19).optional(Some(1), Writer::length);
    let envelope = envelope.text("_AMQ_LARGE_COMPRESSED").i8(2).bool(true).0.into();
    let message =
        Message { envelope, body: Some(encoder.finish().unwrap().into()), delivery_count: 1 };
    assert_eq!(message.plain_body(), Err(CoreError::Malformed("a body of over 32 MiB")));
}

fn any_stream() -> impl Strategy<Value = Vec<u8>> {
    let kind = prop::sample::select(vec![10i8, 12, 20, 21, 75, 76, 77, 114, -17, -19, 99]);
    let small_numbers =
        prop::collection::vec(prop_oneof![4 => Just(0u8), 3 => 0..16u8, 1 => any::<u8>()], 0..90);
    let piece = prop_oneof![
        4 => (prop_oneof![0..40usize, 16_000..17_000usize], WITH_BODIES..=HEADERS_ONLY)
            .prop_map(|(length, channel)| delivery(channel, &"é".repeat(length))),
        2 => (any::<prop::sample::Index>(), any::<u8>()).prop_map(|(index, byte)| {
            let mut damaged = delivery(WITH_BODIES, "body");
            *index.get_mut(&mut damaged) = byte;
            damaged
        }),
        3 => (kind, small_numbers).prop_map(|(kind, payload)| frame(kind, WITH_BODIES, &payload)),
        1 => prop::collection::vec(any::<u8>(), 0..30),
    ];
    prop::collection::vec(piece, 0..6).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded(1_000))]

    #[test]
    fn any_bytes_decode_the_same_however_they_are_split(stream in any_stream(), piece in 1..200usize) {
        let (whole, _) = decode_in_pieces(&stream, usize::MAX);
        prop_assert_eq!(&decode_in_pieces(&stream, piece).0, &whole);
        for message in whole.iter().filter_map(message_of) {
            let properties = message.headers().map_or(0, |headers| headers.properties.count());
            prop_assert!(properties <= message.envelope.len());
            let _ = message.text();
        }
    }

    #[test]
    fn strings_of_every_length_read_back(
        characters in ".{1,3}",
        repeats in prop_oneof![0..6usize, 1_360..1_370usize, 4_090..4_100usize],
    ) {
        let text = characters.repeat(repeats);
        let bytes = Writer::default().string(&text).text(&text).0;
        let mut reader = Reader(&bytes);
        prop_assert_eq!(&reader.string().unwrap(), &text);
        prop_assert_eq!(reader.text().unwrap().with(str::to_owned), text);
    }
}
