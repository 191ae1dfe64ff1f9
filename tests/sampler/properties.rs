//! Seeded property tests.

use candle_core::{DType, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use sampling_engine::{RowEdits, RowError, Sample, Sampler, SamplingPath, Sequence, Stage};
use sampling_reference::strategies::{dtypes, full_cases, full_requests, rows, widths};
use sampling_reference::{Judge, Request, check};

use crate::{GONE, params, real_logits, samplers, stacked, tensor};

fn matches_the_reference(path: SamplingPath, count: u32) {
    let judge = Judge::of_full_requests();
    let strategy = (widths(), dtypes())
        .prop_flat_map(|(width, dtype)| (Just(dtype), full_cases(width, dtype)));
    check(count, strategy, |(dtype, (row, request))| {
        judge.compare(path, &row.tensor(dtype), &request)
    });
    judge.assert_excuses_are_rare();
    judge.assert_every_stage_had_effect();
    judge.assert_every_setting_had_effect();
}

#[test]
fn the_fused_path_matches_the_reference() {
    matches_the_reference(crate::FUSED, 8000);
}

#[test]
fn the_tensor_path_matches_the_reference() {
    matches_the_reference(SamplingPath::Tensor, 2500);
}

/// The counts are of cases with rows of 49,152 and of 250,002 logits.
fn matches_the_reference_on_real_logits(path: SamplingPath, counts: [u32; 2]) {
    let judge = Judge::default();
    for (name, count) in ["smollm2", "xlmr"].into_iter().zip(counts) {
        let logits = real_logits(name);
        let strategy = (0..logits.dims()[0])
            .prop_flat_map(|row| (Just(row), full_requests(&logits.get(row).unwrap())));
        check(count, strategy, |(row, request)| judge.compare(path, &logits.get(row)?, &request));
    }
    judge.assert_excuses_are_rare();
}

#[test]
fn the_fused_path_matches_the_reference_on_real_logits() {
    matches_the_reference_on_real_logits(crate::FUSED, [200, 60]);
}

#[test]
fn the_tensor_path_matches_the_reference_on_real_logits() {
    matches_the_reference_on_real_logits(SamplingPath::Tensor, [50, 12]);
}

fn matches_the_reference_on_the_widest_rows(path: SamplingPath, count: u32) {
    const WIDTH: usize = 262_144;
    // Mild enough that most stages still see a very long row.
    let every_stage = params(
        "presence_penalty: 0.5\ndry_multiplier: 0.8\ndynatemp_min: 1.5\ndynatemp_max: 3\ntop_n_sigma: 9\n\
         top_h: 0.905\ntop_k: 200000\ntop_p: 0.9\ntop_a: 0.001\nmin_p: 1e-7\ntfs: 0.99\neta_cutoff: 1e-7\n\
         epsilon_cutoff: 1e-7\ntypical_p: 0.9\nsmoothing_factor: 0.01\nxtc_probability: 1\nxtc_threshold: 0.001",
    );
    let judge = Judge::default();
    check(count, full_cases(WIDTH, DType::BF16), |(row, request)| {
        judge.compare(path, &row.tensor(DType::BF16), &request)
    });
    let orders = Just(Stage::DEFAULT_ORDER.to_vec()).prop_shuffle();
    check(count, (rows(WIDTH), orders), |(row, order)| {
        let mut params = every_stage.clone();
        (params.order, params.seed) = (Some(order), Some(1.into()));
        let request = Request {
            params,
            prompt: vec![5, 6, 7],
            output: vec![5, 6],
            seed: 1,
            ..Request::default()
        };
        judge.compare(path, &row.tensor(DType::BF16), &request)
    });
    judge.assert_excuses_are_rare();
}

#[test]
fn the_fused_path_matches_the_reference_on_the_widest_rows() {
    matches_the_reference_on_the_widest_rows(crate::FUSED, 12);
}

#[test]
fn the_tensor_path_matches_the_reference_on_the_widest_rows() {
    matches_the_reference_on_the_widest_rows(SamplingPath::Tensor, 3);
}

/// Each row's sample, and what its selector learnt.
fn samples<'a>(
    sampler: &Sampler,
    logits: &Tensor,
    requests: impl IntoIterator<Item = &'a Request>,
) -> Vec<(Result<Sample, RowError>, Option<f32>)> {
    let (mut sequences, edits): (Vec<Sequence>, Vec<_>) =
        requests.into_iter().map(|request| (request.sequence(sampler), request.edits())).unzip();
    let rows = sampler.step_with(logits, &mut sequences, &edits).unwrap().into_iter();
    rows.zip(sequences.iter().map(Sequence::mirostat_mu)).collect()
}

#[test]
fn a_token_does_not_depend_on_its_neighbours_or_its_place() {
    let strategy = (widths(), dtypes(), 2..10usize).prop_flat_map(|(width, dtype, rows)| {
        let places = Just((0..rows).collect::<Vec<_>>()).prop_shuffle();
        (Just((width, dtype)), vec(full_cases(width, dtype), rows), places)
    });
    check(120, strategy, |((width, dtype), cases, places)| {
        let rows: Vec<Tensor> = cases.iter().map(|(row, _)| row.tensor(dtype)).collect();
        for sampler in samplers(width) {
            let alone: Vec<_> =
                places.iter().flat_map(|&i| samples(&sampler, &rows[i], [&cases[i].1])).collect();
            let logits = stacked(places.iter().map(|&i| &rows[i]));
            prop_assert_eq!(samples(&sampler, &logits, places.iter().map(|&i| &cases[i].1)), alone);
        }
        Ok(())
    });
}

#[test]
fn a_token_does_not_depend_on_the_thread_count() {
    // Large enough to be spread over threads. Outside a rayon pool, candle's own pool is used.
    let (width, rows) = (20_000, 16);
    let pools = [1, 2, 5]
        .map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    check(6, vec(full_cases(width, DType::F32), rows), |cases| {
        let logits = stacked(cases.iter().map(|(row, _)| row.tensor(DType::F32)));
        for sampler in samplers(width) {
            let alone: Vec<_> = (0..rows)
                .flat_map(|i| samples(&sampler, &logits.get(i).unwrap(), [&cases[i].1]))
                .collect();
            prop_assert_eq!(&samples(&sampler, &logits, cases.iter().map(|case| &case.1)), &alone);
            for pool in &pools {
                prop_assert_eq!(
                    &pool.install(|| samples(&sampler, &logits, cases.iter().map(|case| &case.1))),
                    &alone
                );
            }
        }
        Ok(())
    });
}

#[test]
fn extreme_values_never_give_nan_or_an_empty_row() {
    let tiny = f32::from_bits(1);
    let signed = vec![f32::MAX, f32::MIN, 2e38, -2e38, 1e20, -1e20, 1.0, -1.0, 0.0, tiny, -tiny];
    let positive = || select(vec![f32::MAX, 1e20, 2.0, 1e-5, 1e-20, tiny]);
    let unit = || select(vec![tiny, 1e-20, 0.5, 1f32.next_down()]);
    let logits =
        prop_oneof![vec(select(signed.clone()), 1..6), vec(select(signed.clone()), 250..300)];
    let strategy = logits.prop_flat_map(|logits| {
        let request = full_requests(&tensor(logits.as_slice()));
        (Just(logits), request, vec(positive(), 11), vec(select(signed.clone()), 3), vec(unit(), 9))
    });
    check(2000, strategy, |(logits, mut request, positive, signed, unit)| {
        let p = &mut request.params;
        let replace = |fields: Vec<&mut Option<f32>>, values: &[f32]| {
            fields
                .into_iter()
                .zip(values)
                .for_each(|(field, &value)| *field = field.map(|_| value));
        };
        #[rustfmt::skip]
        replace(vec![
            &mut p.temperature, &mut p.repetition_penalty, &mut p.dry_multiplier, &mut p.dry_base,
            &mut p.dynatemp_max, &mut p.dynatemp_exponent, &mut p.top_n_sigma, &mut p.top_a,
            &mut p.smoothing_factor, &mut p.mirostat_tau, &mut p.mirostat_eta,
        ], &positive);
        #[rustfmt::skip]
        replace(vec![
            &mut p.top_h, &mut p.top_p, &mut p.min_p, &mut p.tfs, &mut p.eta_cutoff,
            &mut p.epsilon_cutoff, &mut p.typical_p, &mut p.xtc_threshold, &mut p.adaptive_target,
        ], &unit);
        replace(vec![&mut p.frequency_penalty, &mut p.presence_penalty], &signed);
        p.dry_base = p.dry_base.map(|base| base.max(1.0));
        p.dynatemp_min = p.dynatemp_min.zip(p.dynatemp_max).map(|(share, max)| share * max);
        p.logit_bias = Some([(0, signed[2])].into());
        (p.allowed_token_ids, p.banned_token_ids, p.begin_banned_token_ids) = (None, None, None);
        (p.bad_words_ids, p.no_repeat_ngram_size, p.stop_token_ids, p.max_tokens) =
            (None, None, None, None);
        p.sequence_bias = None;
        p.encoder_no_repeat_ngram_size = None;
        p.return_timestamps = None;
        p.encoder_repetition_penalty = p.encoder_repetition_penalty.map(|_| positive[1]);
        p.guidance_scale = p.guidance_scale.map(|_| signed[0]);
        let only_maps =
            |stage: &Stage| matches!(stage, Stage::Penalties | Stage::Dry | Stage::Smoothing);
        let keeps_all = p.stages().iter().all(only_maps)
            && p.mirostat.is_none()
            && p.forced_first_token_id.is_none()
            && p.guidance_scale.is_none();
        let unconditional = tensor(Vec::from_iter(logits.iter().rev().copied()));
        let edits = [RowEdits::new().unconditional(&unconditional)];

        for sampler in samplers(logits.len()) {
            let (row, mut sequence) = (tensor(logits.as_slice()), request.sequence(&sampler));
            for _ in 0..2 {
                let filtered = sampler
                    .filtered_logits_with(&row, [&sequence], &edits)?
                    .remove(0)?
                    .to_vec1::<f32>()?;
                let token = sampler.step_with(&row, [&mut sequence], &edits)?.remove(0)?.token;
                let context = format!("{:?} drew {token} of {filtered:?}", sampler.path());
                prop_assert!(
                    filtered.iter().all(|&z| z.is_finite() || (!keeps_all && z == GONE)),
                    "{context}"
                );
                // The noise spans less than e²⁶, so nothing further down can win.
                prop_assert!(
                    filtered.iter().all(|z| z - filtered[token as usize] < 60.0),
                    "{context}"
                );
                prop_assert!(sequence.mirostat_mu().is_none_or(f32::is_finite), "{context}");
            }
        }
        Ok(())
    });
}
