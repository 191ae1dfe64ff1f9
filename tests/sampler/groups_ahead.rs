//! Groups whose steps are queued before the earlier ones have been waited for.

use std::collections::{BTreeMap, VecDeque};

use sampling_engine::{Batch, Group, PendingGroups, RowError, Sampler};

use crate::{downloaded, params, tensor, toy};

const WIDTH: usize = 21;
const PROMPT: [u32; 2] = [1, 2];

fn model(history: &[u32]) -> Vec<f32> {
    toy::logits(history, WIDTH)
}

fn group(sampler: &Sampler, more: &str) -> Group {
    let settings = format!("seed: 5\nmax_tokens: 9\nstop_token_ids: [2]\nlogprobs: 2\n{more}");
    sampler.group(&params(&settings), &PROMPT).unwrap()
}

/// What the model has read of each sample, by the index of its group and its number.
type Caches = BTreeMap<(usize, usize), Vec<u32>>;

/// Submits the step that follows `ahead` others, and gives its tokens to the caches as a device would.
fn submit(sampler: &Sampler, groups: &[Group], ahead: usize, caches: &mut Caches) -> PendingGroups {
    let mut batch = Batch::new();
    let mut rows = Vec::new();
    for (at, group) in groups.iter().enumerate() {
        let numbers: Vec<usize> = if ahead == 0 {
            for sequence in group.running() {
                batch.push(sequence, sequence.position() - 1..sequence.position()).unwrap();
            }
            group.running_numbers().collect()
        } else {
            batch.push_group_ahead(group, ahead).unwrap();
            group.numbers_ahead().collect()
        };
        rows.extend(
            numbers
                .iter()
                .map(|&number| model(caches.get(&(at, number)).map_or(&PROMPT[..], Vec::as_slice))),
        );
    }
    let pending = sampler.submit_groups(&tensor(rows), &batch, groups, &[]).unwrap();
    let tokens: Vec<u32> = downloaded(pending.tokens()).to_vec1().unwrap();
    for ((&(at, _), &number), token) in pending.parents().iter().zip(pending.numbers()).zip(tokens)
    {
        caches.entry((at, number)).or_insert(PROMPT.to_vec()).push(token);
    }
    pending
}

#[test]
fn groups_that_run_ahead_give_the_answers_of_plain_decoding() {
    let kinds =
        ["", "n: 5\ntemperature: 1.5", "n: 2\nbest_of: 4\nstop: [bb]", "n: 3\nmin_tokens: 3"];
    let sampler = toy::sampler(WIDTH).build();
    for depth in 1..=3 {
        let mut groups = kinds.map(|kind| group(&sampler, kind));
        let mut caches = Caches::new();
        let mut queue = VecDeque::new();
        let mut streamed = Caches::new();
        while !groups.iter().all(Group::is_finished) {
            while queue.len() < depth {
                queue.push_back(submit(&sampler, &groups, queue.len(), &mut caches));
            }
            for (at, step) in
                queue.pop_front().unwrap().wait(&mut groups).unwrap().into_iter().enumerate()
            {
                let step = step.unwrap();
                assert_eq!(step.parents.len(), groups[at].running().len());
                for (number, sample) in step.samples {
                    streamed.entry((at, number)).or_default().push(sample.token);
                }
            }
        }
        for pending in queue {
            let steps = pending.wait(&mut groups).unwrap();
            assert!(steps.into_iter().all(|step| step.unwrap().samples.is_empty()));
        }

        for (kind, ahead) in kinds.iter().zip(&groups) {
            let mut plain = group(&sampler, kind);
            toy::run_group(&sampler, &mut plain, model);
            assert_eq!(toy::answers(ahead), toy::answers(&plain), "{kind}, {depth} deep");
        }
        let outputs: Vec<Vec<u32>> =
            toy::answers(&groups[1]).into_iter().map(|answer| answer.0).collect();
        assert_eq!(
            outputs,
            (0..5).map(|number| streamed[&(1, number)].clone()).collect::<Vec<_>>()
        );
        // An earlier sample ends while later ones are in flight.
        assert!(outputs.windows(2).any(|pair| pair[0].len() < pair[1].len()));
    }
}

#[test]
fn a_group_that_needs_its_last_token_fails_alone() {
    let sampler = toy::sampler(WIDTH).build();
    let kinds =
        ["n: 2\nmin_tokens: 3\nfrequency_penalty: 1", "beam_width: 2", "n: 2\nmin_tokens: 3"];
    let mut groups = kinds.map(|kind| group(&sampler, kind));
    let mut caches = Caches::new();
    let [first, second] = [0, 1].map(|ahead| submit(&sampler, &groups, ahead, &mut caches));
    assert!(first.wait(&mut groups).unwrap().iter().all(Result::is_ok));
    let steps = second.wait(&mut groups).unwrap();
    assert!(matches!(
        steps[..],
        [Err(RowError::NeedsLastToken { .. }), Err(RowError::NeedsLastToken { .. }), Ok(_)]
    ));
}

#[test]
fn steps_that_are_waited_for_out_of_order_are_stale() {
    let sampler = toy::sampler(WIDTH).build();
    let mut groups = [group(&sampler, "n: 2")];
    let mut caches = Caches::new();
    let [first, second] = [0, 1].map(|ahead| submit(&sampler, &groups, ahead, &mut caches));
    assert_eq!(second.wait(&mut groups).unwrap(), [Err(RowError::StaleSample)]);
    assert_eq!(first.wait(&mut groups).unwrap().remove(0).unwrap().samples.len(), 2);
}
