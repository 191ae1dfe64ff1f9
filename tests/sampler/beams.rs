//! Beam search, against a plain one that scores every extension in f64.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use sampling_engine::EarlyStopping::{self, *};
use sampling_engine::{Batch, FinishReason, Logits, RowError, Sampler, SamplingParams};
use sampling_reference::check;

use crate::{GONE, params, samplers, toy};

const PROMPT: [u32; 2] = [1, 0];

fn extensions(p: &SamplingParams, width: usize, output: &[u32]) -> Vec<(u32, f64)> {
    let history = [&PROMPT, output].concat();
    let value = |(id, mut value): (u32, f64)| {
        let is_early_stop =
            output.len() < p.min_tokens? && p.stop_token_ids.as_ref()?.contains(&id);
        if is_early_stop || p.banned_token_ids.as_ref()?.contains(&id) {
            return None;
        }
        value *= if history.contains(&id) { f64::from(p.repetition_penalty?) } else { 1.0 };
        Some((id, value))
    };
    (0..).zip(toy::log_softmax(&toy::logits(&history, width))).filter_map(value).collect()
}

fn plain_search(p: &SamplingParams, width: usize) -> Vec<(Vec<u32>, f64)> {
    let (beams, longest, penalty) =
        (p.beam_width.unwrap(), p.max_tokens.unwrap(), f64::from(p.length_penalty.unwrap()));
    let stops: std::collections::BTreeSet<_> = p.stop_token_ids.iter().flatten().collect();
    let (mut running, mut finished) = (vec![(vec![], 0.0)], Vec::<(Vec<u32>, f64)>::new());
    for length in 1..=longest {
        let mut all = Vec::new();
        for (output, sum) in running.drain(..) {
            all.extend(
                extensions(p, width, &output)
                    .into_iter()
                    .map(|(id, value)| ([&output[..], &[id]].concat(), sum + value)),
            );
        }
        all.sort_by(|a, b| b.1.total_cmp(&a.1));
        all.truncate((1 + stops.len()).max(2) * beams);
        for (place, (output, sum)) in all.into_iter().enumerate() {
            if length < longest && !stops.contains(&output[length - 1]) {
                running.push((output, sum));
            } else if place < beams {
                finished.push((output, sum / (length as f64).powf(penalty)));
            }
        }
        running.truncate(beams);
        finished.sort_by(|a, b| b.1.total_cmp(&a.1));
        finished.truncate(beams);
        let horizon =
            if p.early_stopping == Some(Never) && penalty > 0.0 { longest } else { length };
        let is_hopeless =
            |(_, sum): &(_, f64)| sum / (horizon as f64).powf(penalty) <= finished[beams - 1].1;
        if finished.len() == beams
            && (p.early_stopping == Some(Immediate) || running.iter().all(is_hopeless))
        {
            break;
        }
    }
    finished
}

#[test]
fn both_paths_match_the_plain_search() {
    let rules = select::<EarlyStopping>(vec![Heuristic, Immediate, Never]);
    let search = (2..6usize, select(vec![-1.0, 0.0, 0.5, 1.0, 2.0]), rules, 1..9usize, 0..3usize);
    let masks = (vec(0..3u32, 0..3), vec(3..4u32, 0..2), select(vec![1.0, 1.4]));
    check(
        300,
        (select(vec![5, 30, 300]), search, masks),
        |(width, (beams, penalty, rule, longest, shortest), masks)| {
            #[rustfmt::skip]
        let params = SamplingParams::builder()
            .beam_width(beams).n(beams).length_penalty(penalty).early_stopping(rule).max_tokens(longest)
            .min_tokens(shortest).stop_token_ids(masks.0).banned_token_ids(masks.1).repetition_penalty(masks.2)
            .temperature(0.3).top_k(1).build()?;
            let wanted = plain_search(&params, width);
            for sampler in samplers(width) {
                let mut group = sampler.group(&params, &PROMPT)?;
                toy::run_group(&sampler, &mut group, |history| toy::logits(history, width));
                prop_assert_eq!(group.completions().len(), wanted.len());
                for (got, (output, score)) in group.completions().iter().zip(&wanted) {
                    prop_assert_eq!(got.sequence().output(), output);
                    prop_assert!((got.score().unwrap() - score).abs() < 1e-5 * (1.0 + score.abs()));
                }
            }
            Ok(())
        },
    );
}

fn search(sampler: &Sampler, settings: &str, model: impl Fn(&[u32]) -> Vec<f32>) -> Vec<Vec<u32>> {
    let mut group = sampler.group(&params(settings), &PROMPT).unwrap();
    toy::run_group(sampler, &mut group, model);
    group.completions().iter().map(|beam| beam.sequence().output().to_vec()).collect()
}

#[test]
fn ties_go_to_the_lower_beam_and_id_and_dead_ends_are_dropped() {
    for sampler in samplers(3) {
        assert_eq!(
            search(&sampler, "beam_width: 4\nn: 4\nmax_tokens: 2", |_| vec![0.0; 3]),
            [[0, 0], [0, 1], [0, 2], [1, 0]]
        );
        let only_after_two = |history: &[u32]| match history {
            [_, _] | [.., 2] => vec![GONE, 0.0, 0.0],
            _ => vec![GONE; 3],
        };
        assert_eq!(
            search(&sampler, "beam_width: 4\nn: 4\nmax_tokens: 2", only_after_two),
            [[2, 1], [2, 2]]
        );
    }
}

#[test]
fn a_processor_acts_on_logprobs_and_a_stop_string_ends_a_beam() {
    let sampler = toy::sampler(2).build();
    let mut group = sampler
        .group(&params("beam_width: 2\nstop: b\nmax_tokens: 5\nlength_penalty: 0"), &PROMPT)
        .unwrap();
    group.running_mut().for_each(|sequence| {
        sequence.add_processor(|_, _, values| {
            values[1] -= 1.0;
            Ok(())
        })
    });
    toy::run_group(&sampler, &mut group, |_| vec![7.0; 2]);
    let best = &group.completions()[0];
    assert_eq!(best.sequence().finish_reason(), Some(&FinishReason::StopString("b".into())));
    approx::assert_abs_diff_eq!(best.score().unwrap(), 0.5f64.ln() - 1.0, epsilon = 1e-6);
}

#[test]
fn a_search_that_cannot_run_is_refused() {
    let sampler = Sampler::new(3);
    let error =
        sampler.group(&params("beam_width: 2\nearly_stopping: never"), &PROMPT).unwrap_err();
    assert!(error.to_string().starts_with("max_tokens is not set"), "{error}");

    let (mut group, mut batch) =
        (sampler.group(&params("beam_width: 2"), &PROMPT).unwrap(), Batch::new());
    for (row, ends, wanted) in [
        (GONE, &[2][..], Some(RowError::NoToken)),
        (0.0, &[2], None),
        (0.0, &[3, 2], Some(RowError::BeamsOutOfStep)),
    ] {
        batch.clear();
        group.running().zip(ends).for_each(|(beam, &end)| batch.push(beam, 0..end).unwrap());
        let step = sampler
            .step_groups(Logits::f32(&[row; 3], 3), &batch, [&mut group], &[])
            .unwrap()
            .remove(0);
        assert_eq!(step.err(), wanted);
    }
}

#[test]
fn a_ban_lowers_a_score_unless_the_logits_are_renormalised() {
    let settings = "beam_width: 2\nmax_tokens: 1\nbanned_token_ids: [0]";
    for sampler in samplers(3) {
        for (renormalizes, probability) in [(false, 0.3f64), (true, 0.6)] {
            let settings = params(&format!("{settings}\nrenormalize_logits: {renormalizes}"));
            let mut group = sampler.group(&settings, &PROMPT).unwrap();
            toy::run_group(&sampler, &mut group, |_| [0.5, 0.3, 0.2].map(f32::ln).to_vec());
            let score = group.completions()[0].score().unwrap();
            approx::assert_abs_diff_eq!(score, probability.ln(), epsilon = 1e-5);
        }
    }
}
