//! Committing, vetoing, rolling back and changing a sequence.

use proptest::prelude::*;
use sampling_engine::{FinishReason, Logits, RowError, Sampler, Sequence};
use sampling_reference::check;
use sampling_reference::strategies::full_requests;

use crate::draws::p_value;
use crate::{params, samplers, tensor, toy};

const STATEFUL: &str = "seed: 1\nmirostat: 2\nfrequency_penalty: 0.4\npenalty_last_n: 5\ndry_multiplier: 1\nlogprobs: 1";

fn started(sampler: &Sampler, yaml: &str, steps: usize) -> Sequence {
    let mut sequence = sampler.sequence(&params(yaml), &[1, 2]).unwrap();
    (0..steps).for_each(|_| drop(toy::step(sampler, &mut sequence)));
    sequence
}

#[test]
fn a_discarded_sample_changes_nothing_and_a_committed_one_is_a_step() {
    let sampler = toy::sampler(20).build();
    let (mut stepped, mut committed) =
        (started(&sampler, STATEFUL, 0), started(&sampler, STATEFUL, 0));
    for _ in 0..20 {
        sampler.sample(&tensor(&[0f32; 20]), [&committed]).unwrap();
        assert_eq!(committed.snapshot(), stepped.snapshot());
        let row = toy::logits(&committed.tokens(), 20);
        let sample = sampler.sample(&tensor(row), [&committed]).unwrap().remove(0).unwrap();
        assert_eq!(sample, toy::step(&sampler, &mut stepped));

        let mut altered = sample.clone();
        altered.token += 1;
        assert_eq!(committed.commit(&altered), Err(RowError::StaleSample));
        assert_eq!(committed.fork(1).commit(&sample), Err(RowError::StaleSample));
        committed.commit(&sample).unwrap();
        assert_eq!(committed.commit(&sample), Err(RowError::StaleSample));
    }
    assert_eq!(committed.snapshot(), stepped.snapshot());
}

#[test]
fn a_redraw_after_a_veto_is_unbiased() {
    // Token 0 is unwanted. It shares a block with token 1, and not with token 300.
    let mut row = vec![crate::GONE; 301];
    (row[0], row[1], row[300]) = (0.6f32.ln(), 0.2f32.ln(), 0.2f32.ln());
    for (sampler, draws) in samplers(301).into_iter().zip([20_000, 2_000]) {
        let counts = |is_fresh: bool| {
            let mut counts = [0, 0];
            let first = sampler.sequence(&params("seed: 1"), &[]).unwrap();
            for mut sequence in (0..draws).map(|stream| first.fork(stream)) {
                let draw = |sequence: &Sequence| {
                    sampler
                        .sample_with(Logits::f32(&row, 301), [sequence], &[])
                        .unwrap()
                        .remove(0)
                        .unwrap()
                        .token
                };
                let mut token = draw(&sequence);
                if token == 0 {
                    sequence.veto(0).unwrap();
                    if !is_fresh {
                        sequence.set_attempt(0).unwrap();
                    }
                    token = draw(&sequence);
                }
                counts[[1, 300].iter().position(|&id| id == token).unwrap()] += 1;
            }
            counts
        };
        assert!(p_value(&counts(true), &[0.5, 0.5]) > 1e-3);
        assert!(p_value(&counts(false), &[0.5, 0.5]) < 1e-6, "reusing the noise shows as a bias");
    }
}

#[test]
fn a_veto_moves_a_greedy_row_on_and_lasts_for_one_position() {
    let (sampler, row) = (Sampler::new(3), tensor(&[1f32, 3.0, 2.0]));
    let mut sequence = sampler.sequence(&params("temperature: 0"), &[]).unwrap();
    sequence.veto(1).unwrap();
    (0..2).for_each(|_| drop(sampler.step(&row, [&mut sequence]).unwrap()));
    assert_eq!(sequence.output(), [2, 1]);
}

#[test]
fn truncating_or_restoring_gives_the_sequence_that_was_there() {
    let sampler = toy::sampler(20).build();
    check(
        400,
        (full_requests(&tensor(toy::logits(&[], 20))), 0..12usize),
        |(mut request, kept)| {
            let p = &mut request.params;
            (p.stop, p.early_stop_window, p.early_stop_threshold) =
                (Some(vec!["abé".into(), "bbb".into()]), Some(3), Some(0.5));
            (p.max_tokens, p.logprobs) = (Some(12), Some(1.into()));
            let step = |sequence: &mut Sequence| toy::try_step(&sampler, sequence);
            let (mut sequence, mut past) =
                (sampler.sequence(&request.params, &request.prompt)?, Vec::new());
            while past.last().is_none_or(|(_, sample): &(_, Result<_, _>)| sample.is_ok()) {
                past.push((sequence.snapshot()?, step(&mut sequence)));
            }

            let kept = kept.min(sequence.output().len());
            sequence.truncate(kept);
            for mut resumed in [sequence, sampler.restore(&past[kept].0)?] {
                for (snapshot, sample) in &past[kept..] {
                    prop_assert_eq!(&resumed.snapshot()?, snapshot);
                    prop_assert_eq!(&step(&mut resumed), sample);
                }
            }
            Ok(())
        },
    );
}

#[test]
fn the_next_turn_is_a_new_sequence_that_keeps_its_selector() {
    let sampler = toy::sampler(20).build();
    for selector in ["", "\nmirostat: 2"] {
        let settings = format!(
            "seed: 1\npresence_penalty: 2\nrepetition_penalty: 1.3\nmax_tokens: 6{selector}"
        );
        let mut chat = started(&sampler, &settings, 6);
        let (prompt, mu) = ([&chat.tokens(), &[7, 8][..]].concat(), chat.mirostat_mu());
        chat.extend_prompt(&[7, 8]).unwrap();
        assert_eq!(
            (chat.prompt(), chat.output(), &*chat.text(), chat.mirostat_mu()),
            (&prompt[..], &[][..], "", mu)
        );
        if selector.is_empty() {
            let mut fresh = sampler.sequence(&params(&settings), &prompt).unwrap();
            assert_eq!(toy::finish(&sampler, &mut chat), toy::finish(&sampler, &mut fresh));
        }
    }
}

#[test]
fn new_settings_apply_from_the_next_token_to_the_whole_history() {
    let sampler = toy::sampler(20).build();
    let mut changed = started(&sampler, "seed: 1", 5);
    let mut replayed = sampler
        .sequence(&params("seed: 1\nfrequency_penalty: 3\nmax_tokens: 15"), &[1, 2])
        .unwrap();
    changed.output().iter().for_each(|&token| replayed.push(token).unwrap());

    assert!(changed.set_params(&params("banned_token_ids: [20]")).is_err());
    changed.set_params(&params("frequency_penalty: 3\nmax_tokens: 15")).unwrap();
    assert_eq!(toy::finish(&sampler, &mut changed), toy::finish(&sampler, &mut replayed));

    changed.set_params(&params("max_tokens: 17")).unwrap();
    toy::step(&sampler, &mut changed);
    changed.set_params(&params("max_tokens: 3")).unwrap();
    assert_eq!(changed.finish_reason(), Some(&FinishReason::MaxTokens));
}

#[test]
fn a_selector_keeps_its_memory_only_while_it_stays_on() {
    let sampler = toy::sampler(20).build();
    let mut sequence = started(&sampler, STATEFUL, 4);
    let mu = sequence.mirostat_mu();
    sequence.set_params(&params("mirostat: 2\nmirostat_tau: 3")).unwrap();
    assert_eq!(sequence.mirostat_mu(), mu);
    sequence.set_params(&params("")).unwrap();
    toy::step(&sampler, &mut sequence);
    sequence.set_params(&params("mirostat: 2\nmirostat_tau: 3")).unwrap();
    assert_eq!(sequence.mirostat_mu(), Some(6.0));
}
