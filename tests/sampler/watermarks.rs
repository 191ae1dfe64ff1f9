//! Marking text, and finding the mark.

use clap::Parser;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use runner::model::{Model, ModelFlags};
use runner::serving::{Engine, Request};
use sampling_engine::watermark::detect;
use statrs::distribution::{ContinuousCDF, Normal};

use crate::draws::p_value;
use crate::{params, samplers, tensor, toy};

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
        Request::new(&sampler, &settings, model.encode("Tell a long story.").unwrap()).unwrap()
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
