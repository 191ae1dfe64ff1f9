//! Chains: their values between calls, their lengths, and those that are built from requests.

use candle_core::{DType, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use sampling_engine::filters::{self, Chain, PerRow, kind};
use sampling_engine::{Error, Sampler, SamplingParams, Stage};
use sampling_ops::test_device;
use sampling_reference::strategies::{dtypes, rows};
use sampling_reference::{check, values};

use super::agreement::is_close;
use crate::{GONE, filtered, params, stacked, tensor};

fn rows_of(logits: Result<Tensor, Error>) -> Vec<Vec<f32>> {
    logits.unwrap().to_vec2().unwrap()
}

fn message<T>(result: Result<T, Error>) -> String {
    result.err().unwrap().to_string()
}

/// Settings for a vocabulary of at least 8 tokens. Each line is one choice, and a request takes several.
const SETTINGS: [&str; 22] = [
    "allowed_token_ids: [1, 2, 3, 5, 7]",
    "banned_token_ids: [2]\nlogit_bias: {3: 2.5}",
    "stop_token_ids: [5]\nban_eos: true",
    "remove_invalid_values: true",
    "repetition_penalty: 1.7",
    "frequency_penalty: 0.6\npresence_penalty: -0.4",
    "penalty_last_n: 5",
    "penalize_prompt: true",
    "penalty_slope: 0.3",
    "dry_multiplier: 0.8\ndry_allowed_length: 1\ndry_breaker_ids: [3]\ndry_last_n: 12",
    "temperature: 0.7",
    "temperature: 0",
    "dynatemp_min: 0.5\ndynatemp_max: 1.5",
    "top_k: 30",
    "top_p: 0.913",
    "min_p: 0.021\ntop_a: 0.11",
    "top_n_sigma: 2.1\ntop_h: 0.813",
    "tfs: 0.953\ntfs_over_survivors: true",
    "eta_cutoff: 0.0011\nepsilon_cutoff: 0.0003\ntypical_p: 0.913",
    "smoothing_factor: 0.2",
    "xtc_probability: 1\nxtc_threshold: 0.051\nxtc_spared_ids: [1]",
    "min_keep: 3",
];

fn requests() -> impl Strategy<Value = SamplingParams> {
    let orders = proptest::option::of(Just(Stage::DEFAULT_ORDER.to_vec()).prop_shuffle());
    (vec(select(SETTINGS.to_vec()), 0..8), orders).prop_map(|(lines, order)| {
        let mut keys = std::collections::BTreeMap::new();
        keys.extend(
            lines.iter().flat_map(|lines| lines.lines()).map(|line| (line.split(':').next(), line)),
        );
        let mut request = params(&keys.into_values().collect::<Vec<_>>().join("\n"));
        request.order = order;
        request
    })
}

#[test]
fn a_chain_of_requests_gives_the_rows_that_a_sampler_draws_from() {
    let batches = select(vec![8, 40, 300, 1500]).prop_flat_map(|width| {
        let tokens = || vec(0..8u32, 0..10);
        (Just(width), vec((rows(width), requests(), tokens(), tokens()), 1..4))
    });
    check(300, (batches, dtypes()), |((width, batch), dtype)| {
        let logits = stacked(batch.iter().map(|(row, ..)| row.tensor(dtype)));
        let requests: Vec<SamplingParams> =
            batch.iter().map(|(_, request, ..)| request.clone()).collect();
        let histories: Vec<_> =
            batch.iter().map(|(_, _, prompt, output)| (prompt, output)).collect();
        let mut chain = Chain::from_params(&requests, width)?;
        chain.set_histories(&histories)?;
        let got = chain.apply(&logits)?;

        let sampler = Sampler::new(width);
        for (index, (_, request, prompt, output)) in batch.iter().enumerate() {
            let row = logits.get(index)?;
            if request.remove_invalid_values.is_none()
                && values(&row).iter().any(|logit| logit.is_nan())
            {
                // A sampler fails such a row, and a chain puts the NaNs back.
                let is_nan =
                    |row: &Tensor| values(row).into_iter().map(f32::is_nan).collect::<Vec<_>>();
                prop_assert_eq!(is_nan(&got.get(index)?), is_nan(&row));
                continue;
            }
            let mut request = request.clone();
            request.ignore_eos = Some(true);
            let mut sequence = sampler.sequence(&request, prompt)?;
            for &token in output {
                sequence.push(token)?;
            }
            let wanted = filtered(&sampler, &row, &sequence, Default::default());
            for (got, wanted) in values(&got.get(index)?).into_iter().zip(wanted) {
                prop_assert!(
                    is_close(got, wanted),
                    "row {index} has {got}, and the sampler {wanted}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn requests_and_histories_can_change_between_calls_in_both_forms() {
    let logits = tensor(&[[4f32, 8.0, 3.0, f32::NAN]; 2]).to_dtype(DType::F16).unwrap();
    let k = PerRow::scalar(2, &test_device()).unwrap();
    let mut chain = Chain::from_params(&[params("repetition_penalty: 4")], 3).unwrap().top_k(&k);
    let assert_gives = |chain: &Chain, wanted: [[f32; 3]; 2]| {
        assert_eq!(rows_of(chain.apply(&logits)), wanted);
        assert_eq!(rows_of(chain.apply_plain(&logits)), wanted);
    };
    assert_gives(&chain, [[4.0, 8.0, GONE]; 2]);
    chain.set_histories(&[([0], [99]), ([99], [1])]).unwrap();
    assert_gives(&chain, [[GONE, 8.0, 3.0], [4.0, GONE, 3.0]]);
    chain.set_params(&[params("temperature: 0"), params("presence_penalty: 1")]).unwrap();
    assert_gives(&chain, [[GONE, 8.0, GONE], [4.0, 7.0, GONE]]);
    let refusal = message(chain.set_params(&[params(""), params("mirostat: 2")]));
    assert!(refusal.starts_with("params[1].mirostat is 2"), "{refusal}");
    assert_gives(&chain, [[GONE, 8.0, GONE], [4.0, 7.0, GONE]]);
}

#[test]
fn values_and_tables_can_change_between_calls_and_a_clone_keeps_its_values() {
    let device = test_device();
    let logits = tensor(&[[1f32, 4.0, 2.0]; 2]);
    let mask = filters::token_mask(&[[0]], 3, &device).unwrap();
    let mut chain =
        Chain::new().ban_tokens(&mask).temperature(&PerRow::scalar(2.0, &device).unwrap());
    let clone = chain.clone();
    chain.set(&PerRow::<kind::Temperature>::new(&[0.5, 0.0], &device).unwrap()).unwrap();
    assert_eq!(rows_of(chain.apply(&logits)), [[GONE, 8.0, 4.0], [GONE, 4.0, GONE]]);

    mask.slice_set(&filters::token_mask(&[[1]], 3, &device).unwrap(), 0, 0).unwrap();
    assert_eq!(rows_of(clone.apply(&logits)), [[0.5, GONE, 1.0]; 2]);
}

/// A GPU launch has room for a limited number of changes and of tables.
#[test]
fn a_chain_can_be_of_any_length() {
    let device = test_device();
    let logits = tensor(vec![(0..1500).map(|id| id as f32).collect::<Vec<f32>>()]);
    let [double, halve] = [0.5, 2.0].map(|heat| PerRow::scalar(heat, &device).unwrap());
    let mut chain = Chain::new();
    assert_eq!(rows_of(chain.apply(&logits)), logits.to_vec2::<f32>().unwrap());
    for _ in 0..70 {
        chain = chain.temperature(&double).temperature(&halve);
    }
    for id in 0..25 {
        chain = chain.ban_tokens(&filters::token_mask(&[[id]], 1500, &device).unwrap());
    }
    let wanted: Vec<f32> = (0..1500).map(|id| if id < 25 { GONE } else { id as f32 }).collect();
    assert_eq!(rows_of(chain.apply(&logits)), [wanted]);
}

#[test]
fn a_chain_with_nothing_to_do_still_gives_logits_of_its_own() {
    for chain in [Chain::new(), Chain::from_params(&[params("")], 2).unwrap()] {
        let logits = tensor(&[[1f32, 2.0]]);
        let results = [chain.apply(&logits), chain.apply_plain(&logits)];
        logits.slice_set(&tensor(&[[7f32, 7.0]]), 0, 0).unwrap();
        assert_eq!(results.map(rows_of), [[[1.0, 2.0]]; 2]);
    }
}

#[test]
fn a_large_batch_gives_each_row_what_it_would_get_alone() {
    let device = test_device();
    let (rows, width) = (1030, 260);
    let logit = |at: usize| (at * 7919 % 1009) as f32 / 100.0;
    let logits =
        tensor((0..rows * width).map(logit).collect::<Vec<f32>>()).reshape((rows, width)).unwrap();
    let counts: Vec<usize> = (0..rows).map(|row| row % 7).collect();
    let together = rows_of(filters::top_k(&logits, &PerRow::new(&counts, &device).unwrap()));
    for row in [0, 1, 515, 1023, 1024, 1029] {
        let k = PerRow::scalar(counts[row], &device).unwrap();
        assert_eq!(together[row], values(&filters::top_k(&logits.get(row).unwrap(), &k).unwrap()));
    }
}

#[test]
fn a_setting_that_takes_a_sampler_is_refused_by_name_unless_it_is_off() {
    let refusal = |settings: &str| message(Chain::from_params(&[params(settings)], 8));
    for (settings, start) in [
        ("mirostat: 2", "mirostat is 2, but must be off in a chain"),
        ("min_tokens: 3", "min_tokens is 3, but"),
        ("regex: a+", "regex is \"a+\", but"),
        ("guidance_scale: 1.5", "guidance_scale is 1.5, but"),
        ("beam_width: 2", "beam_width is 2, but"),
        ("bad_words_ids: [[1, 2]]", "bad_words_ids is a list of 1, but"),
        ("watermarking_config: {hashing_key: 123456}", "watermarking_config is a map of"),
        ("dry_multiplier: 0.8", "dry_sequence_breakers is unset, which means the default"),
        ("xtc_probability: 0.5", "xtc_probability is 0.5, but must be 0 or 1"),
        ("xtc_probability: 1\nxtc_spares_ends: true", "xtc_spares_ends is true, but"),
        ("banned_token_ids: [8]", "banned_token_ids has token id 8, but"),
    ] {
        assert!(refusal(settings).starts_with(start), "{}", refusal(settings));
    }
    let off = "mirostat: 0\nmirostat_tau: 3\nguidance_scale: 1\nmin_tokens: 0\nbad_words: []\nbeam_width: 1\n\
               return_timestamps: false\ndry_sequence_breakers: [a]\nseed: 1\nmax_tokens: 9\nlogprobs: 2\nstop: [x]";
    let chain = Chain::from_params(&[params(off)], 2).unwrap();
    assert_eq!(rows_of(chain.apply(&tensor(&[[1f32, 2.0]]))), [[1.0, 2.0]]);
}

#[test]
fn a_chain_that_cannot_run_says_why() {
    let device = test_device();
    let logits = tensor(&[[0f32; 4]; 3]);
    let scale = PerRow::scalar(2.0, &device).unwrap();
    let of_requests = |count: usize| Chain::from_params(&vec![params(""); count], 4).unwrap();
    let mut with_histories = of_requests(1);
    with_histories.set_histories(&[([1], [2]); 2]).unwrap();
    for (chain, wanted) in [
        (
            Chain::new().greedy().guidance(&logits, &scale),
            "guidance is filter 2 of the chain, but must be first",
        ),
        (
            Chain::new().greedy().remove_invalid_values(),
            "remove_invalid_values is filter 2 of the chain, but must be first, or just after guidance",
        ),
        (
            of_requests(1).guidance(&logits, &scale),
            "guidance is after the requests' settings, but must be first",
        ),
        (
            of_requests(2),
            "the number of requests is 2, but must be 1, or one for each of the 3 row(s)",
        ),
        (
            with_histories,
            "the number of histories is 2, but must be 1, or one for each of the 3 row(s)",
        ),
        (
            Chain::from_params(&[params("")], 5).unwrap(),
            "logits has 4 column(s), but must have at least the vocabulary size, 5",
        ),
    ] {
        assert_eq!(message(chain.apply(&logits)), wanted);
        assert_eq!(message(chain.apply_plain(&logits)), wanted);
    }

    let mut chain = Chain::new().guidance(&logits, &scale);
    assert_eq!(
        message(chain.set(&PerRow::<kind::TopP>::scalar(0.5, &device).unwrap())),
        "the parameter to set is top_p, but must be one that the chain's appended filters were given: [guidance_scale]"
    );
    assert_eq!(
        message(chain.set_params(&[])),
        "the chain is built from filters, but must be built by from_params, for set_params"
    );
}
