//! Submitting batches, groups, and steps ahead.

use candle_core::Tensor;
use sampling_engine::{Batch, Group, RowError, Sampler, Sequence};

use crate::{params, paths, samplers, tensor, toy};

const WIDTH: usize = 21;

/// Each sequence is read from its start, but for `unread` tokens.
fn forward<'a>(sequences: impl IntoIterator<Item = (&'a Sequence, usize)>) -> (Batch, Tensor) {
    let (mut batch, mut rows) = (Batch::new(), Vec::new());
    for (sequence, unread) in sequences {
        let end = sequence.position() - unread;
        batch.push(sequence, 0..end).unwrap();
        rows.extend((1..=end).map(|end| toy::logits(&sequence.tokens()[..end], WIDTH)));
    }
    (batch, tensor(rows))
}

#[test]
fn a_submitted_batch_is_a_sampled_one_with_the_tokens_early() {
    for sampler in samplers(WIDTH) {
        let settings = [
            "prompt_logprobs: 1",
            "prompt_logprobs: 2\ntop_k: 5",
            "logprobs: 1",
            "allowed_token_ids: [7]",
            "",
        ];
        let sequence =
            |yaml| sampler.sequence(&params(&format!("seed: 4\n{yaml}")), &[1, 2, 3]).unwrap();
        let mut sequences = settings.map(sequence);
        for unread in [[1, 0, 0, 0, 0], [1; 5]] {
            let (batch, logits) = forward(sequences.iter().zip(unread));
            let wanted = sampler.sample_batch(&logits, &batch, &sequences, &[]).unwrap();
            let pending = sampler.submit_batch(&logits, &batch, &sequences, &[]).unwrap();
            let early = pending.tokens().clone();
            assert_eq!(pending.wait(&sequences).unwrap(), wanted);
            let tokens = wanted.into_iter().map(|row| row.unwrap().sample.map_or(0, |it| it.token));
            assert!(tokens.eq(early.to_vec1::<u32>().unwrap()));
        }

        let (batch, logits) = forward(sequences.iter().zip([0; 5]));
        let pending = sampler.submit_batch(&logits, &batch, &sequences, &[]).unwrap();
        sequences[1].push(1).unwrap();
        assert!(matches!(
            pending.wait(&sequences).unwrap()[..3],
            [Ok(_), Err(RowError::StaleSample), Ok(_)]
        ));
    }
}

#[test]
fn steps_that_are_queued_ahead_are_those_of_plain_decoding() {
    for sampler in paths().map(|path| toy::sampler(WIDTH).path(path).build()) {
        for settings in [
            "top_k: 9\nxtc_probability: 0.5\nlogprobs: 1\nbad_words_ids: [[2]]",
            "min_tokens: 4\nstop_token_ids: [3]\nlogit_bias: {3: 50}",
            "begin_banned_token_ids: [5]\nlogit_bias: {5: 50}\nforced_last_token_id: 9\nmax_tokens: 5",
            "stop: aa\nlogit_bias: {0: 9}",
        ] {
            let mut plain =
                sampler.sequence(&params(&format!("seed: 2\n{settings}")), &[1]).unwrap();
            plain.veto(4).unwrap();
            let (mut sequence, mut history, mut queued) = (plain.clone(), vec![1], Vec::new());
            sampler.check_ahead(&sequence).unwrap();
            for ahead in 0..7 {
                let mut batch = Batch::new();
                if ahead == 0 {
                    batch.push(&sequence, 0..1)
                } else {
                    batch.push_ahead(&sequence, ahead)
                }
                .unwrap();
                let logits = tensor(toy::logits(&history, WIDTH));
                let pending = sampler.submit_batch(&logits, &batch, [&sequence], &[]).unwrap();
                history.extend(pending.tokens().to_vec1::<u32>().unwrap());
                queued.push(pending);
            }
            for pending in queued {
                let wanted = sampler
                    .step(&tensor(toy::logits(&plain.tokens(), WIDTH)), [&mut plain])
                    .unwrap()
                    .remove(0);
                let got =
                    pending.wait([&sequence]).unwrap().remove(0).map(|row| row.sample.unwrap());
                assert_eq!(got, wanted, "{settings}");
                got.iter().for_each(|sample| sequence.commit(sample).unwrap());
            }
            assert!(sequence.output().len() > 1);
        }
    }
}

#[test]
fn a_setting_that_needs_the_last_token_is_named_and_fails_its_row_alone() {
    let sampler = toy::sampler(WIDTH).path(crate::FUSED).build();
    let free = sampler.sequence(&params(""), &[1]).unwrap();
    let logits = tensor(vec![toy::logits(&[], WIDTH); 2]);
    for (settings, name) in [
        ("presence_penalty: 1", "penalty"),
        ("dry_multiplier: 1", "DRY"),
        ("no_repeat_ngram_size: 2", "no_repeat_ngram_size"),
        ("bad_words_ids: [[1], [1, 2]]", "bad word"),
        ("mirostat: 2", "mirostat"),
        ("regex: a+", "grammar"),
        ("reasoning_end_token_ids: [2]\nthinking_budget: 9", "thinking_budget"),
    ] {
        let (mut sequences, mut batch) =
            ([sampler.sequence(&params(settings), &[1]).unwrap(), free.clone()], Batch::new());
        sequences.iter().for_each(|sequence| batch.push_ahead(sequence, 1).unwrap());
        let error = sampler.check_ahead(&sequences[0]).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
        let pending = sampler.submit_batch(&logits, &batch, &sequences, &[]).unwrap();
        assert!(
            sampler
                .sample_batch(&logits, &batch, &sequences, &[])
                .unwrap_err()
                .to_string()
                .contains("submit_batch")
        );
        sequences[1].push(0).unwrap();
        let rows = pending.wait(&sequences).unwrap();
        assert!(rows[0] == Err(error) && rows[1].is_ok(), "{rows:?}");
    }
    let processed = Sampler::builder(WIDTH).batch_processor(|logits, _| Ok(logits.clone())).build();
    assert!(matches!(processed.check_ahead(&free), Err(RowError::NeedsLastToken { .. })));
    assert!(Batch::new().push_ahead(&free, 0).unwrap_err().to_string().starts_with("steps is 0"));
}

#[test]
fn submitted_groups_take_the_steps_of_step_groups() {
    for sampler in samplers(WIDTH) {
        let settings = [
            "n: 3\nprompt_logprobs: 1\nstop_token_ids: [0, 1, 2]",
            "beam_width: 2\nlogprobs: 1",
            "",
            "n: 1\nbest_of: 2",
        ];
        let group = |yaml| {
            sampler.group(&params(&format!("seed: 5\nmax_tokens: 4\n{yaml}")), &[1, 2]).unwrap()
        };
        let (mut groups, mut plain) = (settings.map(group), settings.map(group));
        for unread in [1, 0, 0, 0, 0] {
            let (batch, logits) =
                forward(groups.iter().flat_map(Group::running).map(|it| (it, unread)));
            let wanted = sampler.step_groups(&logits, &batch, &mut plain, &[]).unwrap();
            let pending = sampler.submit_groups(&logits, &batch, &groups, &[]).unwrap();
            let (parents, tokens) = (pending.parents().to_vec(), pending.tokens().clone());
            assert_eq!(pending.wait(&mut groups).unwrap(), wanted);

            // Every sequence that goes on is among the early tokens, in order, after its parent.
            let tokens =
                if parents.is_empty() { Vec::new() } else { tokens.to_vec1::<u32>().unwrap() };
            let mut early = parents.into_iter().zip(tokens);
            for (number, (group, step)) in
                groups.iter().zip(wanted).enumerate().filter(|_| unread == 0)
            {
                for (sequence, parent) in group.running().zip(step.unwrap().parents) {
                    assert!(
                        early
                            .any(|it| it == ((number, parent), *sequence.output().last().unwrap()))
                    );
                }
            }
        }
        assert!(groups.iter().all(Group::is_finished));

        let mut groups = settings.map(group);
        let (batch, logits) = forward(groups.iter().flat_map(Group::running).map(|it| (it, 0)));
        let pending = sampler.submit_groups(&logits, &batch, &groups, &[]).unwrap();
        groups[1].running_mut().for_each(|sequence| sequence.push(3).unwrap());
        assert!(matches!(
            pending.wait(&mut groups).unwrap()[..],
            [Ok(_), Err(RowError::StaleSample), Ok(_), Ok(_)]
        ));
    }
}
