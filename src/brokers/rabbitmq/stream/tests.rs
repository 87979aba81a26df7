use bytes::Bytes;
use proptest::prelude::*;

use crate::model::message::{Header, Message, Typed};
use crate::model::testing::seeded;
use crate::protocols::rabbit_stream::{message, wire};

fn sample(body: &[u8], number: i64) -> Message {
    let values = [
        Typed::Long(number),
        Typed::Byte(number as i8),
        Typed::Bytes(body.to_vec()),
        Typed::String("é".into()),
        Typed::Null,
    ];
    let mut message = Message {
        message_id: Some("m".into()),
        headers: values.into_iter().map(|value| Header::new("h", value)).collect(),
        properties: [("group_sequence".to_owned(), "7".to_owned())].into(),
        ..Message::default()
    };
    message.set_bytes(body);
    message
}

#[test]
fn a_few_bytes_cannot_ask_for_much_memory_or_stack() {
    let billions_of_nulls = [0, 0x53, 0x77, 0xf0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, 0x40];
    assert!(message::decode(billions_of_nulls.to_vec().into()).is_err());
    assert!(message::decode(vec![0; 100_000].into()).is_err());
    assert!(wire::metadata(&mut Bytes::from_static(&[0xff; 4])).is_err());
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_message_reads_back_as_it_was_written(body: Vec<u8>, number: i64) {
        let message = sample(&body, number);
        let (mut read, read_body) = message::decode(message::encode(&message).unwrap().into()).unwrap();
        read.set_bytes(&read_body);
        prop_assert_eq!(read, message);
    }

    #[test]
    fn damaged_bytes_never_yield_more_than_they_hold(damage: Vec<(prop::sample::Index, u8)>) {
        let mut bytes = message::encode(&sample(b"body", 1)).unwrap();
        for (place, byte) in damage.into_iter().take(6) {
            *place.get_mut(&mut bytes) = byte;
        }
        let length = bytes.len();
        let bytes = Bytes::from(bytes);
        prop_assert!(message::decode(bytes.clone()).map_or(0, |(message, _)| message.headers.len()) <= length);
        prop_assert!(wire::metadata(&mut bytes.clone()).map_or(0, |streams| streams.len()) <= length);
        prop_assert!(wire::chunk(bytes, |_, _, _| true).is_err());
    }
}
