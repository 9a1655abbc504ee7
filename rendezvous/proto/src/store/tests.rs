use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const GREETING: &[u8] = &[0, 0xCE, 0xF7, 0x85, 0x3C];

fn key(name: &str) -> Key {
    name.as_bytes().into()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

fn drain(replies: &mut Replies) -> Vec<u8> {
    std::iter::repeat_with(|| replies.take_batch()).take_while(|batch| !batch.is_empty()).flatten().collect()
}

/// Serves a request and returns all that the client is owed.
fn ask(store: &mut Store, client: ClientId, request: Request) -> Vec<u8> {
    let mut replies = Replies::default();
    store.serve(client, request, &mut replies).unwrap();
    drain(&mut replies)
}

fn released(store: &mut Store) -> Vec<ClientId> {
    store.newly_released().collect()
}

fn decode_in_pieces(bytes: &[u8], piece: usize) -> (Vec<Request>, Option<Violation>) {
    let mut decoder = Decoder::default();
    let mut requests = Vec::new();
    for piece in bytes.chunks(piece) {
        decoder.input().extend_from_slice(piece);
        loop {
            match decoder.next_request() {
                Ok(Some(request)) => requests.push(request),
                Ok(None) => break,
                Err(violation) => return (requests, Some(violation)),
            }
        }
    }
    (requests, None)
}

#[test]
fn a_failed_compare_set_wakes_no_one() {
    let mut store = Store::default();
    ask(&mut store, 1, Request::Wait(vec![key("k")]));
    let swap = |expected: &str| Request::CompareSet { key: key("k"), expected: expected.into(), desired: "b".into() };
    assert_eq!(ask(&mut store, 2, swap("a")), sized(b"a"));
    assert_eq!(released(&mut store), []);
    assert_eq!(ask(&mut store, 2, swap("")), sized(b"b"));
    assert_eq!(released(&mut store), [1]);
}

#[test]
fn only_arrivals_release_a_barrier() {
    let mut store = Store::default();
    ask(&mut store, 9, Request::Wait(vec![key("b")]));
    assert_eq!(ask(&mut store, 1, Request::Barrier(key("b"), 2)), []);
    assert_eq!(released(&mut store), []);
    ask(&mut store, 2, Request::Add(key("b"), 0));
    assert_eq!(released(&mut store), [9]);
    assert_eq!(ask(&mut store, 2, Request::Barrier(key("b"), 2)), [0]);
    assert_eq!(released(&mut store), [1]);
}

#[test]
fn each_push_wakes_the_next_consumer_once() {
    let mut store = Store::default();
    ask(&mut store, 2, Request::Wait(vec![key("q")]));
    ask(&mut store, 1, Request::Wait(vec![key("q")]));
    ask(&mut store, 3, Request::QueuePush(key("q"), "x".into()));
    assert_eq!(released(&mut store), [2]);
    ask(&mut store, 2, Request::QueuePop(key("q")));
    ask(&mut store, 2, Request::Wait(vec![key("other")]));
    ask(&mut store, 3, Request::QueuePush(key("q"), "y".into()));
    assert_eq!(released(&mut store), [1]);
}

#[test]
fn a_wait_on_a_filled_queue_and_a_missing_key_ends_with_that_key() {
    let mut store = Store::default();
    ask(&mut store, 2, Request::QueuePush(key("q"), "x".into()));
    assert_eq!(ask(&mut store, 1, Request::Wait(vec![key("q"), key("k"), key("k")])), []);
    ask(&mut store, 2, Request::Set(key("k"), Vec::new()));
    assert_eq!(released(&mut store), [1]);
}

#[test]
fn a_release_precedes_the_cancellation_that_crossed_it() {
    let mut store = Store::default();
    ask(&mut store, 1, Request::Wait(vec![key("k")]));
    ask(&mut store, 2, Request::Set(key("k"), Vec::new()));
    assert_eq!(ask(&mut store, 1, Request::CancelWait), [0, 1]);
    assert_eq!(ask(&mut store, 1, Request::CancelWait), [1]);
}

#[test]
fn a_client_that_left_takes_no_push() {
    let mut store = Store::default();
    ask(&mut store, 1, Request::Wait(vec![key("q")]));
    ask(&mut store, 2, Request::Wait(vec![key("q")]));
    store.disconnect(1);
    ask(&mut store, 3, Request::QueuePush(key("q"), Vec::new()));
    assert_eq!(released(&mut store), [2]);
}

#[test]
fn a_truncated_multi_set_is_no_request() {
    let bytes = [GREETING, &[11], &2u64.to_ne_bytes(), &sized(b"a"), &sized(b"1"), &sized(b"b")].concat();
    assert_eq!(decode_in_pieces(&bytes, 7), (vec![], None));
}

#[test]
fn torch_2_1_numbers_operations_one_lower() {
    let bytes = [&[0][..], &sized(b"k"), &sized(b"v"), &[11, 12]].concat();
    let requests = vec![Request::Set(key("k"), "v".into()), Request::CancelWait];
    assert_eq!(decode_in_pieces(&bytes, 1), (requests, Some(Violation::UnknownOperation(12))));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn splitting_the_input_changes_nothing(
        words in prop::collection::vec((0..20u8, 0..4u64, any::<bool>()), 0..40),
        piece in 1..16usize,
    ) {
        // Operation codes and small lengths, so that much of the noise parses.
        let mut bytes = GREETING.to_vec();
        for (code, length, with_code) in words {
if with_code { bytes.push(code); }
            bytes.extend(sized(&vec![code; length as usize]));
        }
        prop_assert_eq!(decode_in_pieces(&bytes, piece), decode_in_pieces(&bytes, bytes.len()));
    }

    #[test]
    fn no_bytes_make_the_store_panic(
        pieces in prop::collection::vec((0..3usize, 0..20u8, prop::collection::vec(0..4u8, 0..3), any::<u8>()), 0..60),
    ) {
let mut store = Store::default();
let mut decoders = [(); 3].map(|()| Decoder::default());
        for (client, code, words, noise) in pieces {
            let decoder = &mut decoders[client];
            if noise < 60 {
                *decoder = Decoder::default();
                store.disconnect(client);
                decoder.input().extend_from_slice(GREETING);
            }
            decoder.input().extend_from_slice(&[code]);
for &word in words.iter() { decoder.input().extend_from_slice(&sized(&vec![b'1'; word.into()])); }
            decoder.input().extend((noise > 240).then_some(noise));
            while let Ok(Some(request)) = decoder.next_request() {
                let _ = store.serve(client, request, &mut Replies::default());
            }
        }
        prop_assert!(store.newly_released().all(|client| client < 3));
    }

    #[test]
    fn an_address_that_is_cut_short_is_none(length in 0..40usize, name_length in prop_oneof![0..4usize, any::<usize>()]) {
        let value = [&name_length.to_ne_bytes()[..], &[2, 0].repeat(20)].concat();
        let address = group_keys::gloo_address(b"/default_pg/0//cpu//0/3", &value[..length]);
        prop_assert!(address.is_none() || length - 24 >= name_length);
    }

    #[test]
    fn values_of_any_size_come_back_in_order(sizes in prop::collection::vec(prop_oneof![0..130usize, 0..200_000usize], 1..6)) {
        let mut store = Store::default();
        let values: HashMap<Key, Vec<u8>> =
            sizes.iter().enumerate().map(|(index, &size)| (key(&index.to_string()), vec![index as u8; size])).collect();
        ask(&mut store, 1, Request::MultiSet(values.clone().into_iter().collect()));
        let expected: Vec<u8> = values.values().flat_map(|value| sized(value)).collect();
        prop_assert!(ask(&mut store, 1, Request::MultiGet(values.into_keys().collect())) == expected);
    }
}
