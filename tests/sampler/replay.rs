//! Tokens that were chosen elsewhere.

use sampling_engine::speculation::{Acceptance, Draft};
use sampling_engine::{Batch, Logprobs, RowEdits, RowError, Sample, Sampler, Sequence};

use crate::{GONE, params, paths, tensor, toy};

const WIDTH: usize = 21;

fn give(sampler: &Sampler, sequence: &mut Sequence, token: u32) -> Result<Sample, RowError> {
    let row = tensor(toy::logits(&sequence.tokens(), WIDTH));
    sampler.step_with(&row, [sequence], &[RowEdits::new().token(token)]).unwrap().remove(0)
}

/// What a client sees of a sample.
fn seen(sample: &Sample) -> (u32, &str, Option<&Logprobs>, Option<f32>, bool) {
    (
        sample.token,
        &sample.text,
        sample.logprobs.as_ref(),
        sample.entropy,
        sample.finish_reason.is_some(),
    )
}

#[test]
fn a_replayed_output_has_the_samples_that_drawing_it_gave() {
    for path in paths() {
        let sampler = toy::sampler(WIDTH).path(path).build();
        for settings in [
            "temperature: 1.5\nstop: [cab]\nreturn_entropy: true",
            "temperature: 0\nfrequency_penalty: 2",
            "top_k: 6\nlogprobs_mode: processed_logprobs\ndry_multiplier: 1",
            "mirostat: 2\nlogprobs_mode: processed_logprobs",
        ] {
            let start = |seed: u32| {
                let all = format!("{settings}\nseed: {seed}\nmax_tokens: 8\nlogprobs: 2");
                sampler.sequence(&params(&all), &[1]).unwrap()
            };
            let mut original = start(1);
            let drawn = toy::finish(&sampler, &mut original);

            let [mut stepped, mut submitted, mut appended, mut verified] = [2, 3, 4, 5].map(start);
            for sample in &drawn {
                assert_eq!(
                    seen(&give(&sampler, &mut stepped, sample.token).unwrap()),
                    seen(sample),
                    "{settings}"
                );

                let row = tensor(toy::logits(&submitted.tokens(), WIDTH));
                let pending =
                    sampler.submit(&row, [&submitted], &[RowEdits::new().token(sample.token)]);
                let given = pending.unwrap().wait([&submitted]).unwrap().remove(0).unwrap();
                assert_eq!(seen(&given), seen(sample), "{settings}");
                submitted.commit(&given).unwrap();

                let given = appended.append(sample.token).unwrap();
                assert_eq!(
                    (&given.text, &given.finish_reason),
                    (&sample.text, &sample.finish_reason)
                );
            }
            assert_eq!(stepped.mirostat_mu(), original.mirostat_mu());
            assert_eq!(stepped.cumulative_logprob(), original.cumulative_logprob());

            // One forward pass serves for the whole output.
            let (output, tokens) = (original.output(), original.tokens());
            let drafts = [Draft::new(output[..output.len() - 1].to_vec())];
            let edits: Vec<_> = output.iter().map(|&token| RowEdits::new().token(token)).collect();
            let mut batch = Batch::new();
            batch.push_draft(&verified, 0..1, &drafts[0]).unwrap();
            let rows = tensor(
                (1..tokens.len()).map(|end| toy::logits(&tokens[..end], WIDTH)).collect::<Vec<_>>(),
            );
            let verdict = sampler.verify_with(&rows, &batch, [&mut verified], &drafts, &edits);
            let samples = verdict.unwrap().rows.remove(0).unwrap().samples;
            assert!(samples.iter().map(seen).eq(drawn.iter().map(seen)), "{settings}");
        }
    }
}

#[test]
fn a_token_that_could_not_have_been_drawn_is_taken_and_teaches_nothing() {
    for path in paths() {
        let sampler = toy::sampler(WIDTH).path(path).build();
        let raw = toy::log_softmax(&toy::logits(&[1], WIDTH))[20] as f32;
        for (settings, logprob) in [
            ("temperature: 0\nlogit_bias: {20: -.inf}", raw),
            ("top_k: 2\nmirostat: 2", raw),
            ("top_k: 2\nmirostat: 2\nlogprobs_mode: processed_logprobs", GONE),
            ("allowed_token_ids: [4]", raw),
        ] {
            let mut sequence =
                sampler.sequence(&params(&format!("logprobs: 1\n{settings}")), &[1]).unwrap();
            let mu = sequence.mirostat_mu();
            let sample = give(&sampler, &mut sequence, 20).unwrap();
            assert_eq!(
                (sequence.output(), &*sample.text, sequence.mirostat_mu()),
                (&[20][..], "ca", mu)
            );
            approx::assert_relative_eq!(sample.logprobs.unwrap().logprob, logprob, epsilon = 1e-4);
        }
    }
}

#[test]
fn a_given_token_is_not_taken_back_for_a_banned_string() {
    let sampler = toy::sampler(WIDTH).build();
    let mut stepped = sampler.sequence(&params("banned_strings: [ab]"), &[1]).unwrap();
    let mut committed = stepped.clone();
    assert_eq!(give(&sampler, &mut stepped, 2).unwrap().rewind, None);
    let edits = [RowEdits::new().token(2)];
    let pending = sampler.submit(&tensor(vec![0f32; WIDTH]), [&committed], &edits).unwrap();
    committed.commit(&pending.wait([&committed]).unwrap().remove(0).unwrap()).unwrap();
    assert_eq!([stepped.output(), committed.output()], [[2], [2]]);
}

#[test]
fn a_token_that_cannot_be_given_fails_its_row() {
    let sampler = toy::sampler(WIDTH).build();
    let mut sequence = sampler.sequence(&params(""), &[1]).unwrap();
    let error = give(&sampler, &mut sequence, 21).unwrap_err();
    assert!(error.to_string().contains("token id 21, but ids must be below"), "{error}");

    let mut guided = sampler.sequence(&params("regex: a+"), &[1]).unwrap();
    assert!(matches!(give(&sampler, &mut guided, 1), Err(RowError::Constraint { .. })));

    let (drafts, mut batch) = ([Draft::new([0, 1])], Batch::new());
    batch.push_draft(&guided, 0..1, &drafts[0]).unwrap();
    let edits = [0, 1, 0].map(|token| RowEdits::new().token(token));
    let verified = sampler.verify_with(
        &tensor(vec![vec![0f32; WIDTH]; 3]),
        &batch,
        [&mut guided],
        &drafts,
        &edits,
    );
    assert!(matches!(verified.unwrap().rows[..], [Err(RowError::Constraint { .. })]));

    let edits = [RowEdits::new().token(4)];
    let row = tensor(vec![0f32; WIDTH]);
    let mut batch = Batch::new();
    batch.push(&sequence, 0..1).unwrap();
    let drafts = [Draft::default().acceptance(Acceptance::Rejection)];
    let verified = sampler.verify_with(&row, &batch, [&mut sequence], &drafts, &edits).unwrap();
    assert!(verified.rows[0].as_ref().unwrap_err().to_string().contains("Match"));

    let mut beams = sampler.group(&params("beam_width: 2"), &[1]).unwrap();
    let error =
        sampler.step_groups(&row, &batch, [&mut beams], &edits).unwrap().remove(0).unwrap_err();
    assert!(error.to_string().contains("beam search"), "{error}");
    assert!(sequence.output().is_empty() && guided.output().is_empty());
}
