//! Marking text, and finding the mark.

use clap::Parser;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use runner::model::{Model, ModelFlags};
use runner::serving::{Engine, Request};
use sampling_engine::watermark::detect;
use sampling_engine::{BoxError, Sampler, Vocabulary};
use statrs::distribution::{ContinuousCDF, Normal};

use crate::draws::p_value;
use crate::{FUSED, params, samplers, tensor, toy};

const WIDTH: usize = 300;
const KEY: &str = "987654321";
const MARKS: [&str; 3] = [
    "watermarking_config: {hashing_key: 987654321, context_width: 1}",
    "watermarking_config: {ngram_len: 4, keys: [987654321, 5, 77, 301, 9, 1200, 43, 650]}",
    "watermark_config: {key: 987654321}",
];

/// SynthID's detector gives none, but its bits are fair coins in a text with no mark.
fn chance(mark: &str, tokens: &[u32], width: usize) -> f64 {
    let found = detect(&params(mark), tokens, width).unwrap();
    found.p_value.unwrap_or_else(|| {
        Normal::standard().sf((found.score - 0.5) * 2.0 * (8.0 * found.scored as f64).sqrt())
    })
}

#[test]
fn a_mark_is_found_is_the_same_on_both_paths_and_keeps_its_key() {
    for mark in MARKS {
        let settings = params(&format!("seed: 1\n{mark}"));
        let outputs = samplers(WIDTH).map(|sampler| {
            let mut sequence = sampler.sequence(&settings, &[1]).unwrap();
            for step in 0..100 {
                sampler.step(&tensor(&[0f32; WIDTH]), [&mut sequence]).unwrap().remove(0).unwrap();
                if step == 50 {
                    sequence = sampler.restore(&sequence.snapshot().unwrap()).unwrap();
                }
            }
            assert!(!format!("{sequence:?} {settings:?} {:?}", sequence.snapshot()).contains(KEY));
            sequence.output().to_vec()
        });
        assert_eq!(outputs[0], outputs[1]);
        assert!(chance(mark, &outputs[0], WIDTH) < 1e-3, "{mark}");
    }
}

#[test]
fn watermarking_false_gives_the_tokens_of_a_request_with_no_key() {
    for sampler in samplers(WIDTH) {
        let output = |more: &str| {
            let settings = params(&format!("seed: 1\nmax_tokens: 20\ntemperature: 3\n{more}"));
            let mut sequence = sampler.sequence(&settings, &[1]).unwrap();
            toy::finish(&sampler, &mut sequence);
            sequence.output().to_vec()
        };
        let keyed = MARKS[2];
        assert_ne!(output(keyed), output(""));
        assert_eq!(output(&format!("{keyed}\nwatermarking: true")), output(keyed));
        assert_eq!(output(&format!("{keyed}\nwatermarking: false")), output(""));
    }
}

#[test]
fn unmarked_tokens_have_uniform_p_values() {
    let mut rng = StdRng::seed_from_u64(1);
    for mark in MARKS {
        let mut counts = [0; 4];
        for _ in 0..200 {
            let tokens: Vec<u32> = (0..300).map(|_| rng.random_range(0..WIDTH as u32)).collect();
            counts[((4.0 * chance(mark, &tokens, WIDTH)) as usize).min(3)] += 1;
        }
        assert!(p_value(&counts, &[0.25; 4]) > 1e-3, "{mark}: {counts:?}");
    }
}

#[test]
fn a_text_that_repeats_itself_is_no_more_evidence_than_its_first_round() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..20 {
        let phrase: Vec<u32> = (0..12).map(|_| rng.random_range(0..WIDTH as u32)).collect();
        let looping = phrase.repeat(30);
        let [once, often] = [&looping[..13], &looping]
            .map(|tokens| detect(&params(MARKS[0]), tokens, WIDTH).unwrap());
        assert_eq!((often.scored, often.hits, often.score), (once.scored, once.hits, once.score));
        assert_eq!(often.evidence[..13], once.evidence);
    }
}

fn marking(mark: &str) -> Sampler {
    Sampler::builder(WIDTH).path(FUSED).watermark(&params(mark)).unwrap().build()
}

#[test]
fn a_banned_string_that_has_every_token_drawn_twice_does_not_remove_the_operators_mark() {
    /// Token 0 is `~`, and every other token is `a`.
    struct Tilde;
    impl Vocabulary for Tilde {
        fn token_bytes(&self, id: u32) -> Option<&[u8]> {
            Some(if id == 0 { b"~" } else { b"a" })
        }
        fn encode(&self, _: &str) -> Result<Vec<u32>, BoxError> {
            Ok(Vec::new())
        }
    }

    let request = params("seed: 1\nmax_tokens: 100\nlogit_bias: {0: 100}\nbanned_strings: ['~']");
    for mark in MARKS {
        let builder = Sampler::builder(WIDTH).vocabulary(Tilde);
        let sampler = builder.watermark(&params(mark)).unwrap().build();
        let mut sequence = sampler.sequence(&request, &[1]).unwrap();
        let mut steps = 0;
        while sequence.finish_reason().is_none() {
            sampler.step(&tensor(&[0f32; WIDTH]), [&mut sequence]).unwrap().remove(0).unwrap();
            steps += 1;
        }
        assert_eq!((steps, sequence.output().len()), (200, 100));
        assert!(chance(mark, sequence.output(), WIDTH) < 1e-3, "{mark}");
    }
}

#[test]
fn a_request_cannot_change_the_operators_mark_and_no_snapshot_holds_it() {
    for mark in MARKS {
        let sampler = marking(mark);
        let output = |sampler: &Sampler, settings: &str| {
            let mut sequence =
                sampler.sequence(&params(&format!("seed: 1\n{settings}")), &[1]).unwrap();
            let warning_count = sequence.warnings().len();
            for step in 0..40 {
                sampler.step(&tensor(&[0f32; WIDTH]), [&mut sequence]).unwrap().remove(0).unwrap();
                match step {
                    10 => sequence = sampler.restore(&sequence.snapshot().unwrap()).unwrap(),
                    20 => sequence.set_params(&params(settings)).unwrap(),
                    _ => {}
                }
            }
            let stored =
                serde_json::to_string(&(sequence.snapshot().unwrap(), sequence.params())).unwrap();
            (
                sequence.output().to_vec(),
                warning_count,
                format!("{stored} {sequence:?} {sampler:?}"),
            )
        };
        let (as_requested, ..) = output(&samplers(WIDTH)[0], mark);
        for (settings, expected_warnings) in [
            ("", 0),
            ("watermarking: false", 1),
            ("watermark_config: {key: 1}", 1),
            ("watermarking_config: {hashing_key: 1, bias: 0}", 1),
        ] {
            let (tokens, warning_count, all_shown) = output(&sampler, settings);
            assert_eq!(
                (tokens, warning_count),
                (as_requested.clone(), expected_warnings),
                "{mark} under {settings}"
            );
            assert!(!all_shown.contains(KEY));
        }
    }
}

#[test]
fn a_request_cannot_see_the_operators_mark_or_choose_a_way_that_cannot_carry_it() {
    let row = tensor(toy::logits(&[], WIDTH));
    for (mark, is_keyed) in MARKS.into_iter().zip([false, false, true]) {
        let sampler = marking(mark);
        for (settings, field, is_refused) in [
            (
                "logprobs: -1\nreturn_entropy: true\nreturn_sampling_mask: true\ntop_p: 0.9",
                "",
                false,
            ),
            ("logprobs: -1\nlogprobs_mode: processed_logits", "logprobs_mode", !is_keyed),
            (
                "logprob_token_ids: [5]\nlogprobs_mode: processed_logprobs",
                "logprobs_mode",
                !is_keyed,
            ),
            ("return_entropy: true\nlogprobs_mode: processed_logprobs", "logprobs_mode", !is_keyed),
            ("beam_width: 2\nmax_tokens: 5", "beam_width", true),
            ("mirostat: 2", "mirostat", is_keyed),
        ] {
            let settings = params(settings);
            if is_refused {
                let error = sampler.group(&settings, &[1]).unwrap_err().to_string();
                assert!(error.contains(field) && !error.contains(KEY), "{error}");
                continue;
            }
            let [marked, plain] = [&sampler, &samplers(WIDTH)[0]].map(|sampler| {
                let mut sequence = sampler.sequence(&settings, &[1]).unwrap();
                (2..8).for_each(|token| sequence.push(token).unwrap());
                let sample = sampler.sample(&row, [&sequence]).unwrap().remove(0).unwrap();
                let ids = sample
                    .logprobs
                    .iter()
                    .flat_map(|logprobs| logprobs.top.iter().map(|&(id, _)| id));
                (
                    Vec::from_iter(ids),
                    sample.entropy.map(|entropy| (entropy * 1e3).round()),
                    sample.sampling_mask,
                )
            });
            assert_eq!(marked, plain);
        }
    }
    assert!(Sampler::builder(WIDTH).watermark(&params("")).is_err());
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn each_mark_is_found_in_200_tokens_of_a_real_model() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        model: ModelFlags,
    }
    let model = Model::load(&Flags::parse_from(["", "--cpu"]).model).unwrap();
    let sampler = model.sampler().build();
    let request = |mark: &str| {
        let settings = params(&format!("seed: 1\nmax_tokens: 200\ntop_k: 40\n{mark}"));
        Request::new(&sampler, &settings, &model.encode("Tell a long story.").unwrap()).unwrap()
    };
    let (mut requests, mut engine) = (MARKS.map(request), Engine::new(&model, &sampler, 64));
    while requests.iter().any(Request::is_running) {
        engine.step(&mut requests).unwrap();
    }
    for (mark, request) in MARKS.iter().zip(requests) {
        let chance =
            chance(mark, request.group.completions()[0].sequence().output(), model.vocab_size);
        println!("{mark}: p = {chance:e}");
        assert!(chance < 1e-3);
    }
}
