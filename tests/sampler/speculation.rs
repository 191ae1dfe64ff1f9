//! Drafting and verifying.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::select;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sampling_engine::speculation::{Acceptance, Draft, Drafter, NgramDrafter, Relaxed, Verdict};
use sampling_engine::{
    Batch, FinishReason, Logits, RowEdits, RowError, Sample, Sampler, SamplingPath, Sequence,
};
use sampling_reference::check;
use sampling_reference::strategies::full_requests;

use crate::draws::p_value;
use crate::{FUSED, GONE, is_emulated, params, paths, samplers, tensor, toy};

/// One step, in which `model` gives the row after each prefix of the draft.
pub fn verify(
    sampler: &Sampler,
    sequence: &mut Sequence,
    draft: Draft,
    model: impl Fn(&[u32]) -> Vec<f32>,
) -> Result<Verdict, RowError> {
    let (position, mut batch) = (sequence.position(), Batch::new());
    batch.push_draft(sequence, position - 1..position, &draft).unwrap();
    let tokens = [&sequence.tokens(), draft.tokens()].concat();
    let mut rows: Vec<_> = (position..=tokens.len()).map(|end| model(&tokens[..end])).collect();
    if let Some(position) = sequence.unconditional_position() {
        batch.push_unconditional(sequence, position - 1..position).unwrap();
        let tokens = [&sequence.unconditional_tokens_from(0), draft.tokens()].concat();
        rows.extend((position..=tokens.len()).map(|end| model(&tokens[..end])));
    }
    sampler.verify(&tensor(rows), &batch, [sequence], &[draft]).unwrap().rows.remove(0)
}

#[test]
fn matching_gives_plain_decodings_samples_and_state_for_any_drafts() {
    const WIDTH: usize = 21;
    let grammars = select(vec![None, None, Some("(a|b|é)*c"), Some("[abc ]{9}"), Some("(ab|ca)+")]);
    let extras = (grammars, any::<[bool; 3]>(), 0..6usize, any::<u64>());
    let (accepted, guided) = (Cell::new(0), Cell::new(0));
    let samplers = paths().map(|path| toy::sampler(WIDTH).path(path).build());
    check(
        700,
        (full_requests(&tensor(toy::logits(&[], WIDTH))), extras),
        |(mut request, (regex, flags, budget, seed))| {
            let p = &mut request.params;
            (p.max_tokens, p.logprobs, p.regex) =
                (Some(16), Some(2.into()), regex.map(String::from));
            p.stop = flags[0].then(|| vec!["bab".into(), "aé".into()]);
            (p.early_stop_window, p.early_stop_threshold) = (flags[1].then_some(3), Some(0.5));
            (p.reasoning_end_token_ids, p.thinking_budget) =
                (flags[2].then(|| vec![1, 0]), Some(budget));
            let (sampler, mut rng) =
                (&samplers[usize::from(seed % 8 == 0)], StdRng::seed_from_u64(seed));
            let model = |history: &[u32]| toy::logits(history, WIDTH);

            let mut plain =
                sampler.sequence(&request.params, &[&[1], &request.prompt[..]].concat())?;
            let (mut speculative, mut wanted) = (plain.clone(), Vec::new());
            let last_error = loop {
                match toy::try_step(sampler, &mut plain) {
                    Ok(sample) => wanted.push(sample),
                    Err(error) => break error,
                }
            };

            let mut got: Vec<Sample> = Vec::new();
            let error = loop {
                let mut guess = |at: usize| match plain.output().get(at) {
                    Some(&token) if rng.random_bool(0.8) => token,
                    _ => rng.random_range(0..WIDTH as u32 + 2),
                };
                let tokens: Vec<u32> = (got.len()..got.len() + 5).map(&mut guess).collect();
                let tokens = &tokens[..rng.random_range(0..=5)];
                let right = tokens
                    .iter()
                    .zip(&plain.output()[got.len()..])
                    .take_while(|(a, b)| a == b)
                    .count();
                match verify(sampler, &mut speculative, Draft::new(tokens.to_vec()), model) {
                    Ok(verdict) => {
                        prop_assert_eq!(verdict.accepted, right);
                        accepted.update(|count| count + right);
                        got.extend(verdict.samples);
                    }
                    Err(error) => break error,
                }
            };
            guided.update(|count| {
                count + usize::from(plain.finish_reason() == Some(&FinishReason::Grammar))
            });
            prop_assert_eq!(
                (got, error, speculative.snapshot()),
                (wanted, last_error, plain.snapshot())
            );
            Ok(())
        },
    );
    let least = [2000, 20].map(sampling_reference::scaled);
    assert!(accepted.get() > least[0] && guided.get() > least[1], "{accepted:?} {guided:?}");
}

/// Four tokens in two blocks.
const IDS: [u32; 4] = [0, 1, 256, 257];
const FIRST: [f64; 4] = [0.4, 0.1, 0.3, 0.2];

fn row_of(probabilities: [f64; 4]) -> Vec<f32> {
    let mut row = vec![GONE; 258];
    IDS.iter().zip(probabilities).for_each(|(&id, p)| row[id as usize] = p.ln() as f32);
    row
}

fn index_of(token: u32) -> usize {
    IDS.iter().position(|&id| id == token).unwrap()
}

/// The distribution turns with the last token.
fn turned(mut probabilities: [f64; 4], history: &[u32]) -> [f64; 4] {
    probabilities.rotate_left(index_of(history[history.len() - 1]));
    probabilities
}

#[test]
fn rejection_and_block_verification_give_the_models_distribution_for_any_draft() {
    let (good, bad) = ([0.35, 0.15, 0.25, 0.25], [0.0, 0.8, 0.05, 0.15]);
    let joint: Vec<f64> = (0..4)
        .flat_map(|first| turned(FIRST, &[IDS[first]]).map(|second| FIRST[first] * second))
        .collect();
    for (sampler, draws) in
        samplers(258).into_iter().zip([if is_emulated() { 2500 } else { 10_000 }, 500])
    {
        let first = sampler.sequence(&params("seed: 1\nmax_tokens: 2"), &[0]).unwrap();
        let fit = |acceptance: Acceptance,
                   length: usize,
                   drafted: Option<[f64; 4]>,
                   stream_offset: u32| {
            let mut counts = [0; 16];
            for mut sequence in (0..draws).map(|stream| first.fork(stream)) {
                while sequence.finish_reason().is_none() {
                    let mut draft = Draft::new(vec![1; length]);
                    if let Some(drafted) = drafted {
                        let drafter =
                            Drafter::new(&sequence.fork(sequence.stream() + stream_offset));
                        let mut drafter = match acceptance {
                            Acceptance::Block => drafter.for_block_verification(),
                            _ => drafter.with_probabilities(),
                        };
                        for _ in 0..length {
                            let row = row_of(turned(drafted, &drafter.sequence().tokens()));
                            sampler.draft(&tensor(row), [&mut drafter]).unwrap();
                        }
                        draft = drafter.into_draft();
                    }
                    verify(&sampler, &mut sequence, draft.acceptance(acceptance), |history| {
                        row_of(turned(FIRST, history))
                    })
                    .unwrap();
                }
                counts[4 * index_of(sequence.output()[0]) + index_of(sequence.output()[1])] += 1;
            }
            p_value(&counts, &joint)
        };
        // An offset of 0 shares the model's noise.
        for (length, drafted, offset) in [
            (2, Some(good), 0),
            (1, Some(bad), 0),
            (2, Some(bad), 1 << 20),
            (1, Some(FIRST), 0),
            (2, None, 0),
        ] {
            for rule in [Acceptance::Rejection, Acceptance::Block] {
                let chance = fit(rule, length, drafted, offset);
                assert!(chance > 1e-3, "{rule:?}, {length} from {drafted:?}: {chance}");
            }
        }
        assert!(fit(Acceptance::All, 1, Some(bad), 0) < 1e-6);
    }
}

#[test]
fn an_accepted_token_teaches_the_selector_and_has_its_logprobs() {
    for sampler in samplers(21) {
        for selector in ["mirostat: 2", "adaptive_target: 0.3\nmin_p: 0.01", "temperature: 0"] {
            let settings = format!(
                "seed: 2\n{selector}\nlogprobs: 2\nlogprobs_mode: processed_logprobs\nmax_tokens: 6"
            );
            let mut plain = sampler.sequence(&params(&settings), &[1]).unwrap();
            let (mut drafter, start) =
                (Drafter::new(&plain).with_probabilities().with_logprobs(2), plain.clone());
            for wanted in toy::finish(&sampler, &mut plain) {
                let drafted = sampler
                    .draft(&tensor(toy::logits(&drafter.sequence().tokens(), 21)), [&mut drafter]);
                assert_eq!(drafted.unwrap().remove(0).unwrap().logprobs, wanted.logprobs);
            }
            for acceptance in [Acceptance::Rejection, Acceptance::All] {
                let (mut sequence, draft) =
                    (start.clone(), drafter.clone().into_draft().acceptance(acceptance));
                let verdict =
                    verify(&sampler, &mut sequence, draft, |history| toy::logits(history, 21))
                        .unwrap();
                assert_eq!((verdict.accepted, sequence.snapshot()), (6, plain.snapshot()));
            }
        }
    }
}

/// The accepted count and the output, where token i has rank i + 1 in every row.
fn ranked(settings: &str, acceptance: Acceptance, draft: &[u32]) -> (usize, Vec<u32>) {
    let results = paths().map(|path| {
        let sampler = toy::sampler(5).path(path).build();
        let mut sequence =
            sampler.sequence(&params(&format!("seed: 1\n{settings}")), &[0]).unwrap();
        let draft = Draft::new(draft.to_vec()).acceptance(acceptance);
        let verdict =
            verify(&sampler, &mut sequence, draft, |_| vec![0.0, -20.0, -21.0, -22.0, -23.0])
                .unwrap();
        assert!(verdict.samples.iter().map(|sample| &sample.token).eq(sequence.output()));
        assert!(sequence.mirostat_mu().is_none_or(|mu| mu > 0.0));
        (verdict.accepted, sequence.output().to_vec())
    });
    assert_eq!(results[0], results[1]);
    results[0].clone()
}

#[test]
fn the_relaxed_rule_takes_candidates_and_a_second_rank_that_is_borne_out() {
    let relaxed =
        |candidates, window| Acceptance::Relaxed(Relaxed::new(candidates, window).unwrap());
    assert_eq!(ranked("", relaxed(3, 2), &[2, 1, 3, 0]), (2, vec![2, 1, 0]));
    // Rank 1 alone reaches this top_p, which the order keeps from removing the others.
    assert_eq!(ranked("top_p: 0.9\norder: []", relaxed(3, 2), &[0, 2, 0, 0]), (1, vec![0, 0]));
    assert_eq!(ranked("", relaxed(1, 2), &[0, 1, 0, 0, 0]), (4, vec![0, 1, 0, 0, 0]));
    assert_eq!(ranked("", relaxed(1, 0), &[1, 0]), (1, vec![1, 0]));
    for (settings, draft) in [
        ("", &[0, 1, 0, 2][..]),
        ("", &[0, 1, 0]),
        ("stop: ba", &[0, 1, 0, 0]),
        ("top_k: 1", &[0, 1, 0, 0]),
    ] {
        assert_eq!(ranked(settings, relaxed(1, 2), draft), (1, vec![0, 0]), "{settings} {draft:?}");
    }
}

#[test]
fn the_benchmark_rules_ignore_the_model_but_not_the_grammar() {
    assert_eq!(ranked("mirostat: 2", Acceptance::All, &[4, 3, 9, 1]), (2, vec![4, 3, 0]));
    assert_eq!(ranked("regex: '[ab]+'", Acceptance::All, &[1, 4, 1]), (1, vec![1, 0]));
    assert_eq!(ranked("", Acceptance::Never, &[0, 0]), (0, vec![0]));
}

#[test]
fn a_stop_inside_an_accepted_run_cuts_it() {
    for acceptance in [
        Acceptance::Match,
        Acceptance::Rejection,
        Acceptance::Relaxed(Relaxed::default()),
        Acceptance::All,
    ] {
        for stop in ["stop: aa", "max_tokens: 2", "regex: aa", "early_stop_window: 2"] {
            assert_eq!(ranked(stop, acceptance, &[0; 4]), (2, vec![0, 0]), "{stop}");
        }
        assert_eq!(ranked("stop_token_ids: [0]", acceptance, &[0; 4]), (1, vec![0]));
    }
}

#[test]
fn ragged_drafts_share_a_batch_with_prompts_and_bad_rows() {
    for sampler in samplers(3) {
        let sequence = |more: &str| {
            sampler.sequence(&params(&format!("temperature: 0\n{more}")), &[1, 1]).unwrap()
        };
        let mut sequences = ["", "", "", "prompt_logprobs: 0", "", "", ""].map(sequence);
        let rejection = Draft::new([0, 0]).acceptance(Acceptance::Rejection);
        let unsound =
            rejection.with_probabilities([tensor(&[1f32, 0.0, 0.0]), tensor(&[3f32, 0.0, 0.0])]);
        let drafts = [
            Draft::new([0, 0, 1]),
            Draft::default(),
            Draft::default(),
            Draft::new([0]),
            Draft::new([0]),
            Draft::new([0]),
            unsound,
        ];
        let mut batch = Batch::new();
        for ((sequence, draft), positions) in
            sequences.iter().zip(&drafts).zip([1..2, 1..2, 0..1, 0..2, 1..2, 1..2, 1..2])
        {
            batch.push_draft(sequence, positions, draft).unwrap();
        }
        let mut rows = vec![[1f32, 0.0, 0.0]; batch.tokens()];
        // Past a rejection, in a prompt chunk, in a first row, and in a later one.
        [3, 5, 9, 12].into_iter().for_each(|row| rows[row][2] = f32::NAN);
        let logits = Logits::f32(rows.as_flattened(), 3);
        assert!(
            sampler
                .sample_batch(logits, &batch, &sequences, &[])
                .unwrap_err()
                .to_string()
                .contains("Sampler::verify")
        );

        let verified = sampler.verify(logits, &batch, &mut sequences, &drafts).unwrap();
        let accepted: Vec<_> =
            verified.rows.iter().map(|row| row.as_ref().ok().map(|row| row.accepted)).collect();
        assert_eq!(accepted, [Some(2), Some(0), Some(0), Some(1), None, Some(1), None]);
        assert_eq!(
            (verified.offsets(), verified.tokens()),
            (vec![0, 3, 4, 4, 6, 6, 7, 7], vec![0; 7])
        );
        assert_eq!(sequences.map(|sequence| sequence.output().len()), [3, 1, 0, 2, 0, 1, 0]);
        assert_eq!(verified.rows[3].as_ref().unwrap().prompt_logprobs.len(), 1);
        assert!(verified.rows[6].as_ref().unwrap_err().to_string().contains("adding up to 3"));
    }
}

#[test]
fn every_rule_gives_the_hosts_verdict_on_every_path() {
    const WIDTH: usize = 1300;
    let relaxed = Acceptance::Relaxed(Relaxed::new(3, 1).unwrap());
    let rules = select(vec![Acceptance::Rejection, Acceptance::Block, relaxed, Acceptance::All]);
    let samplers =
        [FUSED, SamplingPath::Host].map(|path| Sampler::builder(WIDTH).path(path).build());
    let settings = select(vec![
        "temperature: 0",
        "temperature: 0.7",
        "temperature: 3\nfrequency_penalty: 2\nno_repeat_ngram_size: 2",
        "top_k: 20\ntop_p: 0.9\ndry_multiplier: 1\nxtc_probability: 0.3",
        "mirostat: 2",
        "min_p: 0.05\nadaptive_target: 0.3",
    ]);
    let outcomes = Cell::new([0; 2]);
    check(
        150,
        (rules, settings, any::<u64>(), any::<bool>()),
        |(rule, settings, seed, has_rows)| {
            let params = params(&format!("seed: {}\nlogprobs: 1\n{settings}", seed >> 1));
            // Block verification cannot go with XTC's coin.
            let has_coin = rule == Acceptance::Block && settings.contains("xtc");
            let rule = if has_coin { Acceptance::Rejection } else { rule };
            let model = |history: &[u32]| toy::logits(history, WIDTH);
            let start = samplers[1].sequence(&params, &[1])?;
            // The draft model is a warmer copy of the model, with noise of its own.
            let mut drafter = Drafter::new(&start.fork(9)).with_probabilities();
            for _ in 0..4 {
                let warmer = tensor(model(&drafter.sequence().tokens())) * 0.6;
                samplers[1].draft(&warmer?, [&mut drafter])?.remove(0)?;
            }
            let draft = drafter.into_draft();
            let draft =
                if has_rows { draft } else { Draft::new(draft.tokens().to_vec()) }.acceptance(rule);
            let [got, wanted] = samplers.each_ref().map(|sampler| {
                let mut sequence = start.clone();
                let verdict = verify(sampler, &mut sequence, draft.clone(), model).unwrap();
                let ranks: Vec<u32> =
                    verdict.samples.iter().map(|it| it.logprobs.as_ref().unwrap().rank).collect();
                (verdict.accepted, ranks, sequence.output().to_vec())
            });
            outcomes.update(|[taken, refused]| [taken + got.0, refused + usize::from(got.0 < 4)]);
            prop_assert_eq!(got, wanted);
            Ok(())
        },
    );
    assert!(
        outcomes.get().iter().all(|&count| count >= sampling_reference::scaled(20)),
        "{outcomes:?}"
    );
}

#[test]
fn edits_hold_for_a_whole_draft_or_for_one_position() {
    for sampler in samplers(3) {
        let start = sampler.sequence(&params("temperature: 0"), &[0]).unwrap();
        let (drafts, mut batch) = ([Draft::new([1, 1]), Draft::new([0])], Batch::new());
        drafts.iter().for_each(|draft| batch.push_draft(&start, 0..1, draft).unwrap());
        let logits = tensor(vec![vec![2f32, 1.0, 0.0]; 5]);
        let outputs = |edits: &[RowEdits<'_>]| {
            let mut sequences = [start.clone(), start.clone()];
            let verified = sampler.verify_with(&logits, &batch, &mut sequences, &drafts, edits);
            verified.map(|_| sequences.map(|sequence| sequence.output().to_vec()))
        };
        let (none, no_first, last) =
            (RowEdits::new(), RowEdits::new().bitmask(&[0b110]), RowEdits::new().bias(&[(2, 9.0)]));
        assert_eq!(outputs(&[]).unwrap(), [vec![0], vec![0, 0]]);
        assert_eq!(outputs(&[no_first, last]).unwrap(), [vec![1, 1, 1], vec![2]]);
        assert_eq!(
            outputs(&[no_first, last, none, none, no_first]).unwrap(),
            [vec![1, 2], vec![0, 1]]
        );
        assert!(
            outputs(&[none; 3]).unwrap_err().to_string().contains("[5], one for each position")
        );
    }
}

#[test]
fn the_ngram_drafter_prefers_the_longest_ending() {
    let draft = |tokens: &[u32]| {
        let sequence = Sampler::new(9).sequence(&params("{}"), tokens).unwrap();
        NgramDrafter::new(2, 4).unwrap().draft(&sequence, 3).tokens().to_vec()
    };
    assert_eq!(draft(&[1, 2, 3, 7, 2, 3, 8, 1, 2, 3]), [7, 2, 3]);
    assert!(draft(&[1, 2, 3]).is_empty() && NgramDrafter::new(3, 2).is_err());
}
