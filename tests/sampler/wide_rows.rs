//! The GPU kernel against the CPU's, on rows too wide for its list, where it walks, searches and rescans.

use candle_core::{DType, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sampling_engine::{RowEdits, Sample, Sampler, SamplingPath};

use crate::{FUSED, GONE, downloaded, has_gpu_kernel, params, real_logits, uploaded};

/// Settings whose kept sets are exact. Each takes another way through the kernel.
const EXACT: [&str; 17] = [
    "temperature: 0.8",
    "temperature: 0.05",
    "top_k: 300",
    "top_k: 1000",
    "top_k: 5000",
    "top_k: 20000\ntemperature: 3",
    "temperature: 3\nmin_p: 0.001",
    "dynatemp_min: 0.5\ndynatemp_max: 1.5",
    "xtc_probability: 1\nxtc_threshold: 0.001",
    "repetition_penalty: 3\nfrequency_penalty: 1\ntop_k: 40",
    "repetition_penalty: 0.5\nlogit_bias: {9: 30, 700: 25}\ntop_k: 40",
    "smoothing_factor: 0.05\ntop_k: 2000",
    "remove_invalid_values: true\ntop_k: 50",
    "guidance_scale: 1.5\ntop_k: 1500",
    "watermarking_config: {hashing_key: 5, bias: 3}",
    "watermarking_config: {ngram_len: 2, keys: [5, -9, 1234], sampling_table_size: 1000}",
    "watermark_config: {key: 5, context_width: 1}\ntemperature: 2",
];

/// Settings whose cuts end where a long sum reaches a target, so that rounding can move them by a few tokens.
const ROUNDED: [&str; 7] = [
    "temperature: 0.8\ntop_p: 0.95",
    "temperature: 1.5\ntop_p: 0.95",
    "top_k: 5000\ntop_p: 0.99",
    "top_n_sigma: 1",
    "temperature: 2\ntop_n_sigma: 3",
    "temperature: 1.5\ntypical_p: 0.9",
    "tfs: 0.999",
];

/// Draws from `row` after a history, with `second` as the unconditional row if the settings have guidance.
fn draw(
    path: SamplingPath,
    settings: &str,
    row: &Tensor,
    second: &Tensor,
    bitmask: Option<&[u32]>,
) -> Sample {
    let sampler = Sampler::builder(row.elem_count()).path(path).strict_gpu(true).build();
    let wanted = "seed: 7\nreturn_sampling_mask: true\nreturn_entropy: true\nlogprobs: 3";
    let mut sequence = sampler.sequence(&params(&format!("{wanted}\n{settings}")), &[1]).unwrap();
    for token in (0..200).map(|at| at * at % 1009) {
        sequence.push(token).unwrap();
    }
    let mut edits = RowEdits::new();
    if settings.contains("guidance") {
        edits = edits.unconditional(second);
    }
    if let Some(bitmask) = bitmask {
        edits = edits.bitmask(bitmask);
    }
    let sample = sampler.sample_with(row, [&sequence], &[edits]).unwrap().remove(0).unwrap();
    assert_eq!(sampler.row_counts().cpu == 0, path == FUSED && has_gpu_kernel(), "{settings}");
    sample
}

/// Checks every setting on one row. The rows are on the host.
fn check_row(name: &str, row: &Tensor, second: &Tensor, bitmask: Option<&[u32]>) {
    let (row, second) = (uploaded(row), uploaded(second));
    for settings in EXACT.iter().chain(&ROUNDED) {
        let [got, wanted] =
            [FUSED, SamplingPath::Host].map(|path| draw(path, settings, &row, &second, bitmask));
        let place = format!("{name}, {settings}");
        assert_eq!(got.token, wanted.token, "{place}");
        assert!((got.entropy.unwrap() - wanted.entropy.unwrap()).abs() < 1e-3, "{place}");

        let [got_ranks, wanted_ranks] = [&got, &wanted].map(|sample| {
            let logprobs = sample.logprobs.as_ref().unwrap();
            (logprobs.rank, Vec::from_iter(logprobs.top.iter().map(|&(id, _)| id)))
        });
        assert_eq!(got_ranks, wanted_ranks, "{place}");

        let mut kept = [got, wanted].map(|sample| sample.sampling_mask.unwrap());
        kept.sort_by_key(Vec::len);
        let [fewer, more] = kept;
        let slack = if ROUNDED.contains(settings) { 1 + more.len() / 2000 } else { 0 };
        assert!(more.len() - fewer.len() <= slack, "{place}: {} and {}", fewer.len(), more.len());
        assert!(fewer.iter().all(|id| more.binary_search(id).is_ok()), "{place}");
    }
}

#[test]
fn wide_real_rows_give_the_cpus_tokens_and_kept_sets() {
    let real = downloaded(&real_logits("xlmr"));
    let row = |row: usize, start: usize, width: usize, dtype: DType| {
        real.get(row).unwrap().to_dtype(dtype).unwrap().narrow(0, start, width).unwrap()
    };
    // Hundreds of these logits tie at the ends of the long cuts.
    check_row("bf16", &row(4, 0, 131_072, DType::BF16), &row(1, 0, 131_072, DType::F32), None);
    let bitmask: Vec<u32> = (0..1000u32).map(|word| word.wrapping_mul(0x9E37_79B9) | 1).collect();
    let unaligned = row(3, 3, 32_000, DType::F16);
    check_row("masked f16", &unaligned, &row(0, 0, 32_000, DType::BF16), Some(&bitmask));
}

#[test]
fn a_row_with_more_blocks_than_the_kernel_can_list_gives_the_cpus_tokens() {
    // The likeliest tokens are in blocks that share their bins in a draw from a list.
    const WIDTH: usize = 1030 * 256 + 5;
    let mut rng = StdRng::seed_from_u64(1);
    let mut logits: Vec<f32> = (0..WIDTH).map(|_| rng.random_range(-12.0..0.0)).collect();
    for id in [300, 301, 1024 * 256 + 300, WIDTH - 1] {
        logits[id] = 9.0;
    }
    logits[5000..6000].fill(GONE);
    let row = crate::tensor(logits);
    for settings in ["top_k: 4", "top_k: 600", "top_k: 3000", "dynatemp_min: 1\ndynatemp_max: 2"] {
        let samplers =
            [FUSED, SamplingPath::Host].map(|path| Sampler::builder(WIDTH).path(path).build());
        let first = samplers[0].sequence(&params(&format!("seed: 1\n{settings}")), &[1]).unwrap();
        let draws = if settings == "top_k: 4" { 12 } else { 2 };
        let forks = Vec::from_iter((0..draws).map(|stream| first.fork(stream)));
        let rows = vec![row.clone(); forks.len()];
        let [got, wanted] =
            samplers.map(|sampler| sampler.sample_with(&rows[..], &forks, &[]).unwrap());
        assert_eq!(got, wanted, "{settings}");
    }
}

#[test]
fn a_tournament_with_the_most_keys_gives_one_token_on_every_path() {
    let keys = Vec::from_iter(0..128);
    for (seed, top_k) in (0..6).zip([0, 40].into_iter().cycle()) {
        let mut rng = StdRng::seed_from_u64(seed);
        let row = crate::tensor(Vec::from_iter((0..2049).map(|_| rng.random_range(-4f32..4.0))));
        let settings =
            format!("top_k: {top_k}\nwatermarking_config: {{ngram_len: 2, keys: {keys:?}}}");
        let [fused, host] =
            [FUSED, SamplingPath::Host].map(|path| draw(path, &settings, &row, &row, None));
        assert_eq!(fused.token, host.token, "seed {seed}");
        // So many rounds leave all the probability with one token.
        let sampler = Sampler::builder(2049).path(SamplingPath::Host).build();
        let sequence = sampler.sequence(&params(&settings), &[1]).unwrap();
        let logprobs = crate::filtered(&sampler, &row, &sequence, RowEdits::new());
        assert!(logprobs.into_iter().fold(f32::MIN, f32::max).abs() < 1e-3, "seed {seed}");
    }
}

#[test]
fn tail_free_sampling_on_a_nearly_flat_row_keeps_what_it_does_on_the_cpu() {
    let mut rng = StdRng::seed_from_u64(1);
    let row = crate::tensor(Vec::from_iter((0..500).map(|_| rng.random_range(-4e-7f32..4e-7))));
    let [fused, host] =
        [FUSED, SamplingPath::Host].map(|path| draw(path, "tfs: 0.93", &row, &row, None));
    assert_eq!(fused.sampling_mask, host.sampling_mask);
}

#[test]
fn a_row_of_equal_logits_is_cut_by_id() {
    const WIDTH: usize = 20_000;
    let row = crate::tensor(vec![-1.5f32; WIDTH]);
    for (settings, kept) in [("top_k: 7", 7), ("top_k: 9000", 9000), ("top_p: 0.25", 5000)] {
        let sample = draw(FUSED, settings, &row, &row, None);
        assert_eq!(sample.sampling_mask, Some(Vec::from_iter(0..kept)), "{settings}");
    }
}
