//! The reader on recordings of the testbed's clients, cut into segments in any way.

use fastrand::Rng;

use super::playback::{Fingerprints, Piece, Playback, pieces};
use crate::model::event::Stage;
use crate::model::{GapCause, MessageEvent};
use crate::protocols::connection::Protocol;
use crate::protocols::traffic::action::Side;
use crate::protocols::traffic::framer::{BodyLimit, MAX_HEADERS};

const SEEDS: u64 = 20;
const CALLS: usize = 6;
const KEEPS_STARTS: Fingerprints = Fingerprints { limit: BodyLimit(|_| 100), inspect: |_| {} };
const KEEPS_NO_BODY: Fingerprints = Fingerprints { limit: BodyLimit(|_| 0), ..KEEPS_STARTS };
const PROTOCOLS: [(&str, Protocol); 4] = [
    ("amqp091", Protocol::Amqp091),
    ("amqp10", Protocol::Amqp10),
    ("core", Protocol::Core),
    ("openwire", Protocol::OpenWire),
];

/// Calls `check` with each recording's name, protocol and pieces, and its events as it was recorded.
fn on_each_recording(mut check: impl FnMut(&str, Protocol, &[Piece], &[MessageEvent])) {
    for (codec, protocol) in PROTOCOLS {
        let folder = format!("{}/fuzz/inputs/wire-{codec}", env!("CARGO_MANIFEST_DIR"));
        let files =
            std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path().display().to_string());
        let files = Vec::from_iter(
            files.filter(|it| it.ends_with("-caller") || it.ends_with("-responder")),
        );
        assert!(files.len() >= 2, "{codec}");
        for file in files {
            let recording = std::fs::read(&file).unwrap();
            let pieces = pieces(&recording);
            let (events, gaps) = play(None, 0, pieces.iter().copied());
            assert_eq!(gaps, [], "{file}");
            check(&file, protocol, &pieces, &events);
        }
    }
}

fn play<'a>(
    listed_as: Option<Protocol>,
    first_sequence: u32,
    pieces: impl IntoIterator<Item = Piece<'a>>,
) -> (Vec<MessageEvent>, Vec<GapCause>) {
    play_to(Playback::new(listed_as, first_sequence, KEEPS_STARTS), pieces)
}

fn play_to<'a>(
    mut playback: Playback,
    pieces: impl IntoIterator<Item = Piece<'a>>,
) -> (Vec<MessageEvent>, Vec<GapCause>) {
    playback.play(pieces);
    playback.finish()
}

fn part<'a>(piece: Piece<'a>, start: usize, length: usize) -> Piece<'a> {
    let bytes = &piece.bytes[start..piece.bytes.len().min(start + length)];
    Piece { bytes, position: piece.position + start, ..piece }
}

fn split<'a>(piece: Piece<'a>, longest: usize, random: &mut Rng) -> Vec<Piece<'a>> {
    let (mut parts, mut start) = (Vec::new(), 0);
    // The middle of a large body would only take time.
    let longest = longest.max(piece.bytes.len() / 200);
    while start < piece.bytes.len() || parts.is_empty() {
        let length = random.usize(1..=longest);
        parts.push(part(piece, start, length));
        start += length;
    }
    parts
}

/// What was published and delivered.
fn messages(events: &[MessageEvent]) -> Vec<u64> {
    let is_message =
        |event: &&MessageEvent| matches!(event.stage, Stage::Published | Stage::Delivered);
    events.iter().filter(is_message).map(|event| event.identity).collect()
}

#[test]
fn each_recording_shows_its_calls_and_its_user_and_no_password() {
    on_each_recording(|file, _, _, events| {
        let count = |stage| events.iter().filter(|event| event.stage == stage).count();
        // RabbitMQ's AMQP 1.0 client declares its reply queue with a call.
        let calls = CALLS + usize::from(file.ends_with("amqp10/rabbitmq-caller"));
        assert_eq!([Stage::Published, Stage::Delivered].map(count), [calls; 2], "{file}");
        assert!(count(Stage::Acknowledged) == CALLS || file.ends_with("caller"), "{file}");
        let shown = format!("{events:?}");
        assert!(
            shown.contains("odd") && !shown.contains("p@ss") && !shown.contains("w/rd"),
            "{file}"
        );
    });
}

#[test]
fn no_split_repeat_or_reordering_of_segments_changes_what_is_read() {
    let told = |events: &[MessageEvent]| {
        Vec::from_iter(
            events
                .iter()
                .map(|it| (it.stage.clone(), it.identity, it.address.clone(), it.client.clone())),
        )
    };
    on_each_recording(|file, _, pieces, _| {
        for seed in 0..SEEDS {
            let mut random = Rng::with_seed(seed);
            let translator = random.choice([KEEPS_STARTS, KEEPS_NO_BODY]).unwrap();
            let expected = play_to(Playback::new(None, 0, translator), pieces.iter().copied()).0;
            let longest = random.choice([1, 7, 100, 1_500, 70_000]).unwrap();
            let mut segments = Vec::new();
            // One side's answer cannot overtake what it answers.
            for turn in pieces.chunk_by(|a, b| a.side == b.side) {
                let first = segments.len();
                for &piece in turn {
                    segments.extend(split(piece, longest, &mut random));
                    let overlap =
                        part(piece, random.usize(..=piece.bytes.len()), random.usize(..2_000));
                    segments.extend(random.bool().then_some(overlap));
                }
                segments.push(segments[random.usize(..segments.len())]);
                if seed % 2 == 1 {
                    random.shuffle(&mut segments[first..]);
                }
            }
            // The sequence numbers wrap within the connection.
            let (events, gaps) =
                play_to(Playback::new(None, u32::MAX - random.u32(..5_000), translator), segments);
            assert_eq!((told(&events), gaps), (told(&expected), vec![]), "{file}, seed {seed}");
        }
    });
}

#[test]
fn a_lost_segment_is_a_gap_and_makes_up_no_message() {
    on_each_recording(|file, _, pieces, expected| {
        for seed in 0..SEEDS {
            let mut random = Rng::with_seed(seed);
            let mut segments =
                Vec::from_iter(pieces.iter().flat_map(|it| split(*it, 3_000, &mut random)));
            segments.remove(random.usize(1..segments.len() - 2));
            let (events, gaps) = play(None, random.u32(..), segments);
            assert!(gaps.contains(&GapCause::PacketsMissing), "{file}, seed {seed}");
            let known = messages(expected);
            assert!(messages(&events).iter().all(|it| known.contains(it)), "{file}, seed {seed}");
        }
    });
}

#[test]
fn a_connection_joined_anywhere_is_read_from_a_boundary_and_what_is_missed_is_a_gap() {
    on_each_recording(|file, protocol, pieces, expected| {
        let known = messages(expected);
        let mut recovered = 0;
        for seed in 0..SEEDS {
            let mut random = Rng::with_seed(seed);
            let longest = random.choice([100, 1_500, 70_000]).unwrap();
            let segments =
                Vec::from_iter(pieces.iter().flat_map(|it| split(*it, longest, &mut random)));
            let (before, after) = segments.split_at(random.usize(..segments.len() / 2));
            let (events, gaps) = play(Some(protocol), random.u32(..), after.iter().copied());
            let found = messages(&events);
            assert!(found.iter().all(|it| known.contains(it)), "{file}, seed {seed}");
            let earlier = messages(&play(None, 0, before.iter().copied()).0).len();
            assert!(
                earlier + found.len() == known.len() || gaps == [GapCause::ConnectionJoined],
                "{file}, seed {seed}"
            );
            recovered += u64::from(found.contains(known.last().unwrap()));
        }
        assert_eq!(recovered, SEEDS, "{file}");
    });
}

#[test]
fn a_frame_that_claims_a_huge_length_takes_no_memory() {
    static FILLING: [u8; 60_000] = [0; 60_000];
    on_each_recording(|file, protocol, pieces, _| {
        let sent = pieces.last().unwrap();
        for length in [1 << 29, u32::MAX].map(u32::to_be_bytes) {
            let starts: [&[&[u8]]; 2] = match protocol {
                Protocol::Amqp091 => [&[&[1, 0, 1], &length], &[&[3, 0, 1], &length]],
                Protocol::Amqp10 => [
                    &[&length, &[2, 0, 0, 0, 0, 0x53, 0x12]],
                    &[&length, &[2, 0, 0, 0, 0, 0x53, 0x14, 0xd0], &length],
                ],
                Protocol::Core => [
                    &[&length, &[72]],
                    &[&length, &[71, 0, 0, 0, 0, 0, 0, 0, 11, 0x1f, 0xff, 0xff, 0xff]],
                ],
                Protocol::OpenWire => [&[&length, &[3]], &[&length, &[28]]],
            };
            for start in starts.map(<[_]>::concat) {
                let mut playback = Playback::new(None, 0, KEEPS_STARTS);
                playback.play(pieces.iter().copied());
                let mut position = sent.acknowledged;
                for bytes in [&start[..]].into_iter().chain([&FILLING[..]; 25]) {
                    playback.play([Piece {
                        side: Side::Client,
                        bytes,
                        position,
                        acknowledged: sent.position,
                    }]);
                    position += bytes.len();
                    assert!(
                        playback.connections.buffered() < MAX_HEADERS + 2 * FILLING.len(),
                        "{file}"
                    );
                }
            }
        }
    });
}

#[test]
fn tls_and_other_protocols_are_gaps_with_their_causes() {
    let cases: [(&[u8], _); 3] = [
        (b"\x16\x03\x01\x02\x00\x01\x00", GapCause::TlsTraffic),
        (b"CONNECT\naccept-version:1.2\n", GapCause::UndecodedProtocol),
        (b"PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n\x16\x03\x01\x02\x00\x01\x00", GapCause::TlsTraffic),
    ];
    for (bytes, cause) in cases {
        let (events, gaps) =
            play(None, 0, [Piece { side: Side::Client, bytes, position: 0, acknowledged: 0 }]);
        assert_eq!((events.len(), gaps), (0, vec![cause]));
    }
}
