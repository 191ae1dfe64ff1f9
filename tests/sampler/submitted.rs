//! Submitting into the caller's tensor, and submitting drafts and verifications.

use candle_core::{DType, Tensor};
use sampling_engine::speculation::{Acceptance, Draft, Drafter, Relaxed};
use sampling_engine::{Batch, RowError, Sampler, Sequence};

use crate::{params, samplers, tensor, toy};

const WIDTH: usize = 1300;

fn sequence_with(sampler: &Sampler, settings: &str) -> Sequence {
    sampler.sequence(&params(&format!("seed: 5\n{settings}")), &[1]).unwrap()
}

fn next_rows<'a>(sequences: impl IntoIterator<Item = &'a Sequence>) -> Tensor {
    tensor(Vec::from_iter(sequences.into_iter().map(|it| toy::logits(&it.tokens(), WIDTH))))
}

fn values_of(tensor: &Tensor) -> Vec<u32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn each_submit_writes_its_tokens_into_the_first_elements_of_a_view_and_no_others() {
    for sampler in samplers(WIDTH) {
        let mut sequences = ["temperature: 3", "max_tokens: 1", "top_k: 9", ""]
            .map(|it| sequence_with(&sampler, it));
        sequences[1].push(1).unwrap();
        sequences[3].add_processor(|_, _, logits| {
            logits[77] = 99.0;
            Ok(())
        });
        let logits = next_rows(&sequences);
        let drawn = values_of(sampler.submit(&logits, &sequences, &[]).unwrap().tokens());
        assert_eq!([drawn[1], drawn[3]], [0, 77]);
        let mut batch = Batch::new();
        for sequence in &sequences {
            batch.push(sequence, sequence.position() - 1..sequence.position()).unwrap();
        }
        let drafters = sequences.each_ref().map(Drafter::new);

        let submits: [&dyn Fn(&Tensor) -> Tensor; 3] = [
            &|into| sampler.submit_into(&logits, &sequences, &[], into).unwrap().tokens().clone(),
            &|into| {
                sampler
                    .submit_batch_into(&logits, &batch, &sequences, &[], into)
                    .unwrap()
                    .tokens()
                    .clone()
            },
            &|into| {
                sampler.submit_draft_into(&logits, &drafters, 0, into).unwrap().tokens().clone()
            },
        ];
        for submit in submits {
            let whole = tensor(&[[9999u32]; 8]);
            assert_eq!(values_of(&submit(&whole.narrow(0, 2, 5).unwrap())), drawn);
            assert_eq!(values_of(&whole), [&[9999; 2], &drawn[..], &[9999; 2]].concat());
        }
    }
}

#[test]
fn groups_write_their_tokens_into_the_callers_tensor() {
    for sampler in samplers(WIDTH) {
        let mut groups = ["n: 2", "beam_width: 3"]
            .map(|it| sampler.group(&params(&format!("seed: 1\n{it}")), &[1]).unwrap());
        let mut batch = Batch::new();
        let running = Vec::from_iter(groups.iter().flat_map(|group| group.running()));
        running.iter().for_each(|sequence| batch.push(sequence, 0..1).unwrap());
        let logits = next_rows(running);
        let drawn =
            values_of(sampler.submit_groups(&logits, &batch, &groups, &[]).unwrap().tokens());

        let into = tensor(vec![9999u32; 6]);
        let pending = sampler.submit_groups_into(&logits, &batch, &groups, &[], &into).unwrap();
        assert!(pending.wait(&mut groups).unwrap().iter().all(Result::is_ok));
        assert_eq!(values_of(&into), [&drawn[..], &[9999]].concat());
    }
}

#[test]
fn an_unfit_tensor_for_the_tokens_is_refused_by_its_fault() {
    let [sampler, _] = samplers(WIDTH);
    let sequences = ["", ""].map(|it| sequence_with(&sampler, it));
    let square = tensor(&[[0u32; 2]; 2]);
    for (into, fault) in [
        (square.to_dtype(DType::I64).unwrap(), "in u32"),
        (square.t().unwrap(), "contiguous"),
        (tensor(vec![0u32]), "at least 2 elements"),
    ] {
        let error = sampler
            .submit_into(&next_rows(&sequences), &sequences, &[], &into)
            .unwrap_err()
            .to_string();
        assert!(error.contains("the tensor for the tokens") && error.contains(fault), "{error}");
    }
}

#[test]
fn a_draft_that_is_queued_whole_is_the_one_that_draft_makes() {
    for sampler in samplers(WIDTH) {
        let start = sequence_with(&sampler, "temperature: 2\ntop_p: 0.9");
        let new_drafters =
            || [Drafter::new(&start), Drafter::new(&start.fork(1)).with_probabilities()];
        let (mut wanted, mut got, mut queued) = (new_drafters(), new_drafters(), Vec::new());
        for ahead in 0..3 {
            let logits = next_rows(wanted.iter().map(Drafter::sequence));
            let samples = sampler.draft(&logits, &mut wanted).unwrap();
            queued.push((sampler.submit_draft(&logits, &got, ahead).unwrap(), samples));
        }
        for (pending, samples) in queued {
            let tokens = pending.tokens().clone();
            assert_eq!(pending.wait(&mut got).unwrap(), samples);
            assert_eq!(
                values_of(&tokens),
                Vec::from_iter(samples.into_iter().map(|it| it.unwrap().token))
            );
        }

        // Rejection sampling reads the drafts' probabilities.
        let [got, wanted] = [got, wanted].map(|[_, drafter]| {
            let draft = drafter.into_draft().acceptance(Acceptance::Rejection);
            let model = |history: &[u32]| toy::logits(&history[1..], WIDTH);
            crate::speculation::verify(&sampler, &mut start.clone(), draft, model).unwrap()
        });
        assert_eq!(got, wanted);
    }
}

#[test]
fn a_drafter_that_cannot_be_ahead_or_has_moved_fails_alone() {
    let [sampler, _] = samplers(WIDTH);
    let [plain, penalised] = ["", "presence_penalty: 1"].map(|it| sequence_with(&sampler, it));
    let mut drafters = [
        Drafter::new(&plain).for_block_verification(),
        Drafter::new(&penalised),
        Drafter::new(&plain),
    ];
    let logits = next_rows(drafters.iter().map(Drafter::sequence));
    let [first, early, second] =
        [0, 1, 1].map(|ahead| sampler.submit_draft(&logits, &drafters, ahead).unwrap());
    assert_eq!(early.wait(&mut drafters).unwrap()[2], Err(RowError::StaleSample));
    assert!(first.wait(&mut drafters).unwrap().iter().all(Result::is_ok));
    assert!(matches!(
        second.wait(&mut drafters).unwrap()[..],
        [Err(RowError::NeedsLastToken { .. }), Err(RowError::NeedsLastToken { .. }), Ok(_)]
    ));
    assert_eq!(drafters.map(|drafter| drafter.into_draft().tokens().len()), [1, 1, 2]);
}

#[test]
fn submitting_a_verification_and_waiting_is_verifying_and_dropping_it_changes_nothing() {
    let relaxed = Acceptance::Relaxed(Relaxed::default());
    let requests = [
        ("top_k: 3\nfrequency_penalty: 0.3\nlogprobs: 1\nprompt_logprobs: 0", Acceptance::Match),
        ("mirostat: 2", Acceptance::Match),
        ("top_p: 0.9", Acceptance::Rejection),
        ("", Acceptance::Block),
        ("max_tokens: 1", Acceptance::Match),
        ("", relaxed),
        ("", Acceptance::Never),
        ("banned_token_ids: [0]", Acceptance::Match),
    ];
    for sampler in samplers(WIDTH) {
        let mut wanted_sequences = requests.map(|(settings, _)| sequence_with(&sampler, settings));
        let drafts = requests.map(|(_, acceptance)| Draft::new([0, 0, 1]).acceptance(acceptance));
        let (mut batch, mut rows) = (Batch::new(), Vec::new());
        for (sequence, draft) in wanted_sequences.iter().zip(&drafts) {
            batch.push_draft(sequence, 0..1, draft).unwrap();
            rows.extend((1..=4).map(|end| toy::logits(&[1, 0, 0, 1][..end], WIDTH)));
        }
        let (logits, mut sequences) = (tensor(rows), wanted_sequences.clone());
        let wanted = sampler.verify(&logits, &batch, &mut wanted_sequences, &drafts).unwrap();
        assert!(wanted.rows.iter().any(|row| row.as_ref().unwrap().accepted > 0));

        drop(sampler.submit_verify(&logits, &batch, &mut sequences, &drafts, &[]).unwrap());
        assert!(sequences.iter().all(|sequence| sequence.output().is_empty()));
        let pending = sampler.submit_verify(&logits, &batch, &mut sequences, &drafts, &[]).unwrap();
        let tokens = pending.tokens().clone();
        assert_eq!(pending.wait().unwrap().rows, wanted.rows);
        for ((got, wanted), positions) in
            sequences.iter().zip(&wanted_sequences).zip(values_of(&tokens).chunks(4))
        {
            assert_eq!(got.output(), wanted.output());
            assert!(positions.starts_with(got.output()), "{positions:?}");
        }
    }
}
