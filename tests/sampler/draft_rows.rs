//! The forms in which a draft holds its distributions.

use candle_core::{DType, Tensor};
use sampling_engine::speculation::{Acceptance, Draft, Drafter};
use sampling_engine::{RowError, filters};

use crate::speculation::verify;
use crate::{GONE, downloaded, params, samplers, tensor, toy};

const WIDTH: usize = 700;

fn values(row: &Tensor) -> Vec<f32> {
    downloaded(row).to_vec1().unwrap()
}

#[test]
fn a_drafter_keeps_the_distribution_that_each_token_was_drawn_from() {
    for sampler in samplers(WIDTH) {
        for settings in [
            "temperature: 0.8",
            "temperature: 0",
            "top_k: 5\nfrequency_penalty: 1",
            "min_p: 0.01\nlogit_bias: {0: -.inf, 600: 9}",
            "mirostat: 2\nmirostat_tau: 1.5",
            "adaptive_target: 0.2",
            "typical_p: 0.5\nxtc_probability: 0.5\nxtc_threshold: 0.05",
        ] {
            let sequence =
                sampler.sequence(&params(&format!("seed: 3\n{settings}")), &[1]).unwrap();
            let mut drafter = Drafter::new(&sequence).with_probabilities();
            let mut plain = Drafter::new(&sequence);
            let mut expected = Vec::new();
            for _ in 0..3 {
                let row = tensor(toy::logits(&drafter.sequence().tokens(), WIDTH));
                let distribution = sampler.distribution(&row, [drafter.sequence()], &[]).unwrap();
                expected.push(values(&distribution.probabilities.get(0).unwrap()));
                let samples = sampler.draft(&row, [&mut drafter]).unwrap();
                assert_eq!(samples, sampler.draft(&row, [&mut plain]).unwrap(), "{settings}");
            }
            let draft = drafter.into_draft();
            assert_eq!(draft.probabilities().unwrap().len(), 3);
            for (kept, expected) in draft.probabilities().unwrap().iter().zip(expected) {
                approx::assert_relative_eq!(values(kept)[..], expected[..], max_relative = 1e-4);
            }
        }
    }
}

#[test]
fn a_draft_given_as_logits_is_judged_as_their_softmax_is() {
    for sampler in samplers(WIDTH) {
        let mut accepted = Vec::new();
        for (seed, acceptance) in (0..8).zip([Acceptance::Rejection, Acceptance::Block].repeat(4)) {
            let dtype = if seed < 4 { DType::F32 } else { DType::BF16 };
            let rows = [seed, seed + 50]
                .map(|id| tensor(toy::logits(&[id], WIDTH)).to_dtype(dtype).unwrap());
            let softmaxes = rows.iter().map(|row| filters::plain::probabilities(row).unwrap());
            let draft = Draft::new([0, 0]).acceptance(acceptance);
            let drafts = [draft.clone().with_probabilities(softmaxes), draft.with_logits(rows)];
            let [of_probabilities, of_logits] = drafts.map(|draft| {
                let mut sequence =
                    sampler.sequence(&params(&format!("seed: {seed}")), &[1]).unwrap();
                verify(&sampler, &mut sequence, draft, |history| toy::logits(history, WIDTH))
                    .unwrap()
            });
            assert_eq!(of_logits, of_probabilities);
            accepted.push(of_logits.accepted);
        }
        assert!(accepted.contains(&2) && accepted.iter().any(|&count| count < 2), "{accepted:?}");
    }
}

#[test]
fn logits_that_are_no_distribution_fail_their_draft() {
    for sampler in samplers(3) {
        for (row, message) in [
            (tensor(&[0f32, f32::NAN, 0.0]), "NaN"),
            (tensor(&[GONE; 3]), "adding up to 0"),
            (tensor(&[0f32, 1.0]), "of shape [2]"),
            (tensor(&[[0f32, 1.0, 2.0]]), "of shape [1, 3]"),
            (tensor(&[0u32, 1, 2]), "in u32"),
        ] {
            let mut sequence = sampler.sequence(&params(""), &[1]).unwrap();
            let draft = Draft::new([0]).acceptance(Acceptance::Rejection).with_logits([row]);
            let error = verify(&sampler, &mut sequence, draft, |_| vec![0.0; 3]).unwrap_err();
            assert!(matches!(error, RowError::InvalidDraft(_)), "{error}");
            assert!(error.to_string().contains(message), "{error}");
            assert!(sequence.output().is_empty());
        }
    }
}
