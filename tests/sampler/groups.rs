//! `n` and `best_of`.

use std::collections::HashSet;

use sampling_engine::{Batch, Group, Logits, RowError, Sampler};

use crate::{params, samplers, toy};

const SETTINGS: &str =
    "seed: 5\ntemperature: 1.5\nstop_token_ids: [6]\nmin_tokens: 4\nmax_tokens: 12";

fn outputs(sampler: &Sampler, more: &str) -> Vec<Vec<u32>> {
    let mut group = sampler.group(&params(&format!("{SETTINGS}\n{more}")), &[1, 2]).unwrap();
    toy::run_group(sampler, &mut group, |history| toy::logits(history, 40));
    group.completions().iter().map(|completion| completion.sequence().output().to_vec()).collect()
}

fn alone(sampler: &Sampler, stream: u32) -> (Vec<u32>, f64) {
    let mut sequence = sampler.sequence(&params(SETTINGS), &[1, 2]).unwrap().fork(stream);
    toy::finish(sampler, &mut sequence);
    let tokens = sequence.tokens();
    let logprob =
        |at: usize| toy::log_softmax(&toy::logits(&tokens[..at], 40))[tokens[at] as usize];
    (sequence.output().to_vec(), (2..tokens.len()).map(logprob).sum())
}

#[test]
fn samples_differ_from_each_other_and_repeat_from_the_seed() {
    for sampler in samplers(40) {
        let samples = outputs(&sampler, "n: 8");
        assert_eq!(samples.iter().collect::<HashSet<_>>().len(), 8);
        assert!(samples.iter().any(|tokens| tokens.len() < 12));
        assert_eq!(samples, (0..8).map(|stream| alone(&sampler, stream).0).collect::<Vec<_>>());
    }
}

#[test]
fn best_of_keeps_the_likeliest_by_raw_logprob() {
    for sampler in samplers(40) {
        let mut all: Vec<_> = (0..8).map(|stream| alone(&sampler, stream)).collect();
        all.sort_by(|a, b| b.1.total_cmp(&a.1));
        let best: Vec<_> = all.into_iter().take(3).map(|(tokens, _)| tokens).collect();
        assert_eq!(outputs(&sampler, "n: 3\nbest_of: 8"), best);
        assert_eq!(
            outputs(&sampler, "n: 3\nbest_of: 8\nlogprobs: 1\nlogprobs_mode: processed_logits"),
            best
        );
    }
}

#[test]
fn forks_share_the_prompt_even_after_they_grow() {
    let first = Sampler::new(9).sequence(&params(""), &[1; 1000]).unwrap();
    let mut fork = first.fork(1);
    fork.push(2).unwrap();
    assert!(std::ptr::eq(first.prompt(), fork.prompt()));
    assert_eq!(
        (fork.stream(), fork.seed(), &*fork.tokens_from(999)),
        (1, first.seed(), &[1, 2][..])
    );
}

#[test]
fn one_bad_row_leaves_its_whole_group_unchanged_and_no_other() {
    let sampler = Sampler::new(3);
    let group = |yaml| sampler.group(&params(yaml), &[1]).unwrap();
    let mut groups = [
        group("n: 2"),
        group("beam_width: 2"),
        Group::from(sampler.sequence(&params(""), &[1]).unwrap()),
    ];
    let mut step = |rows: &[[f32; 3]]| {
        let mut batch = Batch::new();
        for sequence in groups.iter().flat_map(Group::running) {
            batch.push(sequence, sequence.position() - 1..sequence.position()).unwrap();
        }
        let steps =
            sampler.step_groups(Logits::f32(rows.as_flattened(), 3), &batch, &mut groups, &[]);
        steps.unwrap().into_iter().map(|step| step.map(|step| step.parents)).collect::<Vec<_>>()
    };
    assert_eq!(step(&[[0.0; 3]; 3]), [Ok(vec![0, 0]), Ok(vec![0, 0]), Ok(vec![0])]);
    let (good, bad) = ([0.0; 3], [f32::NAN; 3]);
    let steps = step(&[good, bad, bad, good, good]);
    assert!(matches!(steps[..], [Err(RowError::NaN { .. }), Err(RowError::NaN { .. }), Ok(_)]));
    let lengths: Vec<usize> =
        groups.iter().flat_map(Group::running).map(|sequence| sequence.output().len()).collect();
    assert_eq!(lengths, [1, 1, 1, 1, 2]);
}

#[test]
fn the_single_call_names_the_group_call() {
    for field in ["n", "best_of", "beam_width"] {
        let error =
            Sampler::new(3).sequence(&params(&format!("{field}: 2")), &[]).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("{field} is 2")) && error.contains("Sampler::group"),
            "{error}"
        );
        assert!(Sampler::new(3).sequence(&params(&format!("{field}: 1")), &[]).is_ok());
    }
}
