//! Banned strings stay out of the text, whatever is done to the sequence, and cost a bounded number of steps.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sampling_engine::speculation::Draft;
use sampling_engine::{Batch, FinishReason, Sequence};
use serde_json::{Value, json};

use crate::tiny_tokenizer::{TinyTokenizer, piece_of_byte};
use crate::{GONE, params, tensor, toy};

fn change(sequence: &mut Sequence, name: &str, value: Value) {
    let mut settings = json!(sequence.params());
    settings[name] = value;
    sequence.set_params(&params(&settings.to_string())).unwrap();
}

#[test]
fn a_token_goes_back_to_the_start_of_the_earliest_string_that_it_completes() {
    const CHARACTERS: [&str; 6] = ["a", "A", "b", "é", "É", "K"];
    let words = ["ab", "aab", "bé", "Éa", "bab"];
    let tiny = TinyTokenizer::literal(&words, &[]);
    let mut rng = StdRng::seed_from_u64(1);
    let mut rewinds = 0;
    for _ in 0..150 {
        let mut text = |most: usize| {
            String::from_iter(
                (0..rng.random_range(1..=most)).map(|_| *CHARACTERS.choose(&mut rng).unwrap()),
            )
        };
        let banned = [text(3) + "a", text(4) + "b", text(2) + "é"];
        let lowered = banned.clone().map(|text| text.to_lowercase());
        let mut sequence = tiny.start(json!({"banned_strings": banned}));

        // Each entry is a whole piece of text, with the place of its first token.
        let mut written: Vec<(usize, &str)> = Vec::new();
        'pieces: for _ in 0..40 {
            let piece = *[&CHARACTERS[..], &words].concat().choose(&mut rng).unwrap();
            written.push((sequence.output().len(), piece));
            let text = String::from_iter(written.iter().map(|&(_, piece)| piece)).to_lowercase();
            let expected =
                lowered.iter().filter_map(|banned| text.find(banned)).min().map(|start| {
                    let mut end = 0;
                    let holds_start = |&&(_, piece): &&(usize, &str)| {
                        end += piece.to_lowercase().len();
                        end > start
                    };
                    written.iter().find(holds_start).unwrap().0
                });

            let tokens = if words.contains(&piece) {
                vec![piece.to_owned()]
            } else {
                piece.bytes().map(piece_of_byte).collect()
            };
            let mut place = None;
            for token in tokens {
                // The token may be banned here already.
                let Ok(sample) = tiny.offer(&mut sequence, &token) else { break 'pieces };
                place = sample.rewind.map(|_| sequence.output().len());
            }
            assert_eq!(place, expected, "{banned:?} in {written:?}");
            rewinds += usize::from(place.is_some());
            written.retain(|&(start, _)| start < sequence.output().len());
        }
    }
    assert!(rewinds > 100, "{rewinds}");
}

#[test]
fn a_string_that_a_length_limit_cut_is_still_banned_and_no_sent_text_is_taken_back() {
    let tiny = TinyTokenizer::literal(&[], &[]);
    let letters = ["t", "e", "a", "s"];
    for limit in 1..letters.len() {
        for is_restored in [false, true] {
            let mut sequence = tiny.start(json!({"banned_strings": ["teas"], "max_tokens": limit}));
            let sent = tiny.write(&mut sequence, &letters[..limit]);
            assert_eq!(sent, letters[..limit].concat());
            if is_restored {
                sequence = tiny.sampler.restore(&sequence.snapshot().unwrap()).unwrap();
            }
            change(&mut sequence, "max_tokens", json!(9));
            assert_eq!(tiny.write(&mut sequence, &letters[limit..]), "");
            assert_eq!((sequence.output().len(), &*sequence.text()), (limit, &*sent));
            assert!(!tiny.allows(&sequence, letters[limit]));
        }
    }
}

#[test]
fn a_string_that_is_banned_midway_counts_from_the_text_before() {
    let tiny = TinyTokenizer::literal(&[], &[]);
    let mut sequence = tiny.start(json!({}));
    tiny.write(&mut sequence, &["t", "e"]);
    change(&mut sequence, "banned_strings", json!(["tea"]));
    assert_eq!(tiny.offer(&mut sequence, "a").unwrap().rewind, Some(0));
    assert_eq!(tiny.write(&mut sequence, &["n"]), "n");
}

#[test]
fn a_cut_sequence_and_its_snapshot_go_on_to_the_same_tokens() {
    let sampler = toy::sampler(7).build();
    for seed in 0..12 {
        let settings =
            format!("seed: {seed}\nmax_tokens: 16\ntemperature: 3\nbanned_strings: [aab, bca]");
        let mut whole = sampler.sequence(&params(&settings), &[0]).unwrap();
        toy::finish(&sampler, &mut whole);
        for length in [0, 3, 9] {
            let mut cut = whole.clone();
            cut.truncate(length);
            let restored = sampler.restore(&cut.snapshot().unwrap()).unwrap();
            let [of_cut, of_restored] = [cut, restored].map(|mut sequence| {
                let samples = toy::finish(&sampler, &mut sequence);
                Vec::from_iter(
                    samples.into_iter().map(|sample| (sample.token, sample.rewind, sample.text)),
                )
            });
            assert_eq!(of_cut, of_restored);
        }
    }
}

#[test]
fn bans_end_with_the_strings_that_caused_them_but_a_veto_stays() {
    let tiny = TinyTokenizer::literal(&[], &[]);
    for new_strings in [json!(null), json!(["z"])] {
        let mut sequence = tiny.start(json!({"banned_strings": ["x"]}));
        for piece in ["x", "a", "x"] {
            tiny.offer(&mut sequence, piece).unwrap();
        }
        sequence.veto(tiny.id("v")).unwrap();
        change(&mut sequence, "banned_strings", new_strings);
        assert!(tiny.allows(&sequence, "x") && !tiny.allows(&sequence, "v"));
        sequence.truncate(0);
        assert!(tiny.allows(&sequence, "x"));
    }
}

#[test]
fn a_refused_token_is_not_among_the_verified_ones() {
    let tiny = TinyTokenizer::literal(&[], &[]);
    let mut sequences = ["x", "y"].map(|banned| tiny.start(json!({"banned_strings": [banned]})));
    let mut row = vec![GONE; tiny.sampler.vocab_size()];
    row[tiny.id("x") as usize] = 0.0;
    let mut batch = Batch::new();
    for sequence in &sequences {
        batch.push(sequence, 0..1).unwrap();
    }
    let drafts = [Draft::default(), Draft::default()];
    let verified =
        tiny.sampler.verify(&tensor(vec![row; 2]), &batch, &mut sequences, &drafts).unwrap();
    assert_eq!((verified.tokens(), verified.offsets()), (vec![tiny.id("x")], vec![0, 0, 1]));
}

#[test]
fn a_length_limit_bounds_the_steps_of_a_request_whose_draws_are_all_discarded() {
    // Any two letters are banned, so each of 26 first tokens leads to a rewind, as does the token after it.
    let letters = Vec::from_iter(('a'..='z').map(String::from));
    let pairs = Vec::from_iter(
        letters
            .iter()
            .flat_map(|first| letters.iter().map(move |second| format!("{first}{second}"))),
    );
    let tiny = TinyTokenizer::literal(&[], &[]);
    let mut row = vec![GONE; tiny.sampler.vocab_size()];
    for letter in &letters {
        row[tiny.id(letter) as usize] = 0.0;
    }
    for (limit, reason) in [
        ("max_tokens", FinishReason::MaxTokens),
        ("max_total_tokens", FinishReason::MaxTotalTokens),
    ] {
        let mut sequence = tiny.start(json!({"banned_strings": pairs, limit: 4, "seed": 1}));
        let (mut steps, mut sent) = (0, String::new());
        while sequence.finish_reason().is_none() {
            sent += &tiny
                .sampler
                .step(&tensor(&row[..]), [&mut sequence])
                .unwrap()
                .remove(0)
                .unwrap()
                .text;
            steps += 1;
        }
        assert!((40..=4 * 4 + 32).contains(&steps), "{steps}");
        assert_eq!(
            (sequence.finish_reason(), sent.len(), &*sequence.text()),
            (Some(&reason), 1, &*sent)
        );

        let mut restored = tiny.sampler.restore(&sequence.snapshot().unwrap()).unwrap();
        assert_eq!(restored.finish_reason(), Some(&reason));
        change(&mut restored, limit, json!(50));
        assert_eq!(tiny.write(&mut restored, &["."]), ".");
        sequence.truncate(0);
        assert_eq!(sequence.finish_reason(), None);
    }
}
