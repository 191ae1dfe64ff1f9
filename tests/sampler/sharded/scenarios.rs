//! What every rank runs, on any collective. Each rank also has the whole rows, to compare with.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sampling_engine::LogprobsMode::*;
use sampling_engine::sharded::{Collective, ShardedSampler};
use sampling_engine::{BoxError, Logprobs, RowEdits, RowError, Sample, Sampler, Sequence, Stage};
use sampling_reference::Request;
use sampling_reference::strategies::{full_requests, requests, rows};

use crate::{params, real_logits, stacked, tensor, uploaded};

/// Lets one collective serve several samplers in turn.
struct Lent<'a>(&'a mut dyn Collective);

impl Collective for Lent<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<(), BoxError> {
        self.0.all_gather(own, all)
    }
}

/// The most columns of padding that the ranks have between them.
const PADDING: usize = 300;

/// A green list depends on the padding, which only the ranks' rows have, so the sampler is told it.
fn sampler(width: usize) -> Sampler {
    Sampler::builder(width).padded_vocab_size(width + PADDING).path(crate::FUSED).build()
}

pub fn assert_close(got: &Logprobs, wanted: &Logprobs) {
    assert_within(1e-6, got, wanted);
}

fn assert_within(share: f32, got: &Logprobs, wanted: &Logprobs) {
    let pairs = |all: &Logprobs| [&[(all.token, all.logprob)], &all.top[..], &all.named].concat();
    assert_eq!((got.rank, pairs(got).len()), (wanted.rank, pairs(wanted).len()));
    for (got, wanted) in pairs(got).into_iter().zip(pairs(wanted)) {
        assert!(
            got == wanted
                || (got.0 == wanted.0 && (got.1 - wanted.1).abs() < 2e-5 + share * wanted.1.abs()),
            "{got:?} {wanted:?}"
        );
    }
}

/// A step of this rank's `columns` of `logits`, whose padding is NaN, beside a step of the whole.
fn compare(
    sharded: &mut ShardedSampler<'_>,
    columns: &Range<usize>,
    logits: &Tensor,
    mut sequences: Vec<Sequence>,
    edits: &[RowEdits<'_>],
) {
    let padding = Tensor::full(f32::NAN, (sequences.len(), 400), &Device::Cpu)
        .unwrap()
        .to_dtype(logits.dtype())
        .unwrap();
    let own = uploaded(&Tensor::cat(&[&crate::downloaded(logits), &padding], 1).unwrap())
        .narrow(1, columns.start, columns.len())
        .unwrap();
    let mut plain = sequences.clone();
    let wanted = sharded.sampler().step_with(logits, &mut plain, edits).unwrap();
    let got = sharded.step(&own, &mut sequences, edits).unwrap();

    let token = |row: &Result<Sample, RowError>| {
        row.clone().map(|sample| {
            let has_values = [sample.logprobs.is_some(), sample.entropy.is_some()];
            (sample.token, sample.finish_reason, sample.sampling_mask, has_values)
        })
    };
    for ((got, wanted), (sequence, plain)) in
        got.iter().zip(&wanted).zip(sequences.iter().zip(&plain))
    {
        assert_eq!(token(got), token(wanted), "{:?}", plain.params());
        let logprobs =
            [got, wanted].map(|row| row.as_ref().ok().and_then(|sample| sample.logprobs.as_ref()));
        // A dynamic temperature comes from a sum over the row, whose rounding then scales every logit.
        let share = if plain.params().dynatemp_max.is_some() { 2e-5 } else { 1e-6 };
        logprobs[0]
            .zip(logprobs[1])
            .into_iter()
            .for_each(|(got, wanted)| assert_within(share, got, wanted));
        let numbers = |sequence: &Sequence, row: &Result<Sample, RowError>| {
            let entropy = row.as_ref().ok().and_then(|sample| sample.entropy);
            let mu = sequence.mirostat_mu();
            [sequence.cumulative_logprob(), mu.map(f64::from), entropy.map(f64::from)]
        };
        for (got, wanted) in numbers(sequence, got).into_iter().zip(numbers(plain, wanted)) {
            assert!(
                got == wanted || (got.unwrap() - wanted.unwrap()).abs() < 1e-4,
                "{got:?} {wanted:?}"
            );
        }
    }
}

/// Uneven, in reverse order, off the block borders, and now and then empty or all padding.
fn random_columns(rng: &mut StdRng, width: usize, collective: &dyn Collective) -> Range<usize> {
    let mut borders: Vec<usize> =
        (1..collective.ranks()).map(|_| rng.random_range(0..width + width.min(200))).collect();
    borders.extend([0, width + PADDING]);
    borders.sort_unstable();
    let place = collective.ranks() - 1 - collective.rank();
    borders[place]..borders[place + 1]
}

fn random_request(
    rng: &mut StdRng,
    runner: &mut TestRunner,
    row: &Tensor,
    is_full: bool,
) -> Request {
    let strategy = if is_full { full_requests(row).boxed() } else { requests(row).boxed() };
    let mut request = strategy.new_tree(runner).unwrap().current();
    let p = &mut request.params;
    // Otherwise most plans would start with a stage that gathers the row.
    if rng.random_bool(0.6) {
        use Stage::*;
        let cut = *[TopK, TopP, MinP, Dry].choose(rng).unwrap();
        let rest = p
            .stages()
            .into_iter()
            .filter(|stage| ![Penalties, Temperature, cut].contains(stage) && cut != Dry);
        p.order = Some([Penalties, Temperature, cut].into_iter().chain(rest).collect());
        (p.top_k, p.top_p, p.min_p) =
            (p.top_k.or(Some(20)), p.top_p.or(Some(0.777)), p.min_p.or(Some(0.003)));
    }
    p.logprobs = rng.random_bool(0.6).then(|| rng.random_range(0..8).into());
    p.logprob_token_ids = rng.random_bool(0.2).then(|| vec![0, row.elem_count() as u32 - 1]);
    p.logprobs_mode =
        [RawLogprobs, RawLogits, ProcessedLogprobs, ProcessedLogits].choose(rng).copied();
    (p.temp_scaled_logprobs, p.top_p_normalized_logprobs) =
        (Some(rng.random()), Some(rng.random_bool(0.2)));
    if request.output.is_empty() {
        (p.early_stop_window, p.early_stop_threshold) = (Some(1), Some(0.123));
    }
    request
}

pub fn random_plans(collective: &mut dyn Collective) {
    let (mut rng, mut runner) =
        (StdRng::seed_from_u64(collective.ranks() as u64), TestRunner::deterministic());
    let real = [real_logits("smollm2"), real_logits("xlmr")];
    let (mut total, mut gathered) = (0, 0);
    for turn in 0..180 {
        // Most of the settings that only full requests have gather the row, so those turns are extra.
        let is_full = turn >= 120;
        let logits = real.get(turn / 2).cloned().unwrap_or_else(|| {
            let (width, dtype) = (
                *[3, 256, 700, 9000].choose(&mut rng).unwrap(),
                [DType::F32, DType::BF16][turn % 2],
            );
            let rows: Vec<Tensor> = (0..8)
                .map(|_| rows(width).new_tree(&mut runner).unwrap().current().tensor(dtype))
                .collect();
            stacked(rows)
        });
        let (count, width) = logits.dims2().unwrap();
        let requests: Vec<Request> = (0..count)
            .map(|row| random_request(&mut rng, &mut runner, &logits.get(row).unwrap(), is_full))
            .collect();
        let columns = random_columns(&mut rng, width, collective);
        let mut sharded =
            ShardedSampler::new(sampler(width), Lent(collective), columns.clone()).unwrap();
        let sequences =
            requests.iter().map(|request| request.sequence(sharded.sampler())).collect();
        compare(
            &mut sharded,
            &columns,
            &logits,
            sequences,
            &requests.iter().map(Request::edits).collect::<Vec<_>>(),
        );
        if !is_full {
            total += count as u64;
            gathered += sharded.traffic().gathered_rows;
        }
    }
    assert!(
        total / 20 < gathered && gathered < total / 2,
        "{gathered} of {total} rows were gathered"
    );
}

/// Also prints the traffic of each workload, and holds four of them to a fiftieth of whole rows.
pub fn real_workloads(collective: &mut dyn Collective) {
    let (rank, ranks) = (collective.rank(), collective.ranks());
    let chat = "top_k: 40, top_p: 0.95, min_p: 0.05, repetition_penalty: 1.1, frequency_penalty: 0.1, presence_penalty: 0.1";
    let workloads = [
        ("temperature: 0".to_owned(), true),
        ("temperature: 0.8".to_owned(), true),
        ("temperature: 0.8, min_p: 0.05".to_owned(), true),
        ("temperature: 0.8, top_k: 40, top_p: 0.95".to_owned(), true),
        ("temperature: 0.8, top_p: 0.95".to_owned(), false),
        (format!("temperature: 0.8, {chat}"), false),
        ("temperature: 0.8, top_k: 40, top_p: 0.95, logprobs: 5".to_owned(), false),
    ];
    for logits in [real_logits("xlmr"), real_logits("smollm2")] {
        let (count, width) = logits.dims2().unwrap();
        let columns = width * rank / ranks..width * (rank + 1) / ranks;
        let mut sharded =
            ShardedSampler::new(sampler(width), Lent(collective), columns.clone()).unwrap();
        for (settings, is_held) in &workloads {
            let before = sharded.traffic();
            for seed in 0..3 {
                let params = params(&format!("seed: {seed}\n{}", settings.replace(", ", "\n")));
                let mut first = sharded.sequence(&params, &[]).unwrap();
                (0..512).for_each(|token| first.push(token * 7 % 300).unwrap());
                compare(
                    &mut sharded,
                    &columns,
                    &logits,
                    (0..count as u32).map(|stream| first.fork(stream)).collect(),
                    &[],
                );
            }
            let after = sharded.traffic();
            let bytes = (after.bytes_received - before.bytes_received) as usize / 3 / count;
            let (whole, rounds) =
                (4 * width * (ranks - 1) / ranks, (after.rounds - before.rounds) / 3);
            if rank == 0 {
                println!(
                    "{width} tokens, {ranks} ranks: {bytes} bytes per row, {}× fewer, {rounds} rounds: {settings}",
                    whole / bytes
                );
            }
            assert!(!is_held || width < 250_000 || ranks > 4 || 50 * bytes <= whole);
        }
    }
}

pub fn ties_go_to_the_lowest_global_id(collective: &mut dyn Collective) {
    let place = collective.ranks() - 1 - collective.rank();
    let (sampler, columns) = (sampler(300 * collective.ranks()), 300 * place..300 * (place + 1));
    let mut sharded = ShardedSampler::new(sampler, Lent(collective), columns).unwrap();
    let mut row = vec![-9f32; 300];
    row[298] = if place == 0 { -0.0 } else { 0.0 };
    for settings in ["temperature: 0", "top_k: 1", "top_p: 0"] {
        let sequence = sharded.sequence(&params(&format!("{settings}\nlogprobs: 2")), &[]).unwrap();
        let sample =
            sharded.sample(&tensor(row.clone()), [&sequence], &[]).unwrap().remove(0).unwrap();
        assert_eq!(
            (sample.token, sample.logprobs.unwrap().top.iter().map(|pair| pair.0).collect()),
            (298, vec![298, 598])
        );
    }
}
