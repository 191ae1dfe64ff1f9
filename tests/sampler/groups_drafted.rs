//! Verifying the drafts of groups.

use sampling_engine::speculation::{Acceptance, Draft, Drafter};
use sampling_engine::{Batch, Group, GroupStep, RowEdits, RowError, Sampler, Sequence};

use crate::speculation::verify;
use crate::{params, paths, tensor, toy};

const WIDTH: usize = 21;
const PROMPT: [u32; 3] = [1, 2, 3];

fn model(history: &[u32]) -> Vec<f32> {
    toy::logits(history, WIDTH)
}

fn group(sampler: &Sampler, more: &str) -> Group {
    let settings = format!("seed: 5\nmax_tokens: 9\nstop_token_ids: [3]\nlogprobs: 2\n{more}");
    sampler.group(&params(&settings), &PROMPT).unwrap()
}

/// Drafts up to three tokens from a model that is a little off.
fn draft(sampler: &Sampler, sequence: &Sequence, acceptance: Acceptance) -> Draft {
    if !sequence.takes_drafts() {
        return Draft::default();
    }
    let mut drafter = Drafter::new(sequence).with_probabilities();
    for _ in 0..3 {
        let mut row = model(&drafter.sequence().tokens());
        row[1] += 1.5;
        _ = sampler.draft(&tensor(row), [&mut drafter]).unwrap();
    }
    drafter.into_draft().acceptance(acceptance)
}

/// One step, in which the model reads each running sequence from its last token, or all of it if it has no output.
fn step(
    sampler: &Sampler,
    groups: &mut [Group],
    drafts: &[Draft],
    edits: &[RowEdits<'_>],
    model: impl Fn(&[u32]) -> Vec<f32>,
) -> Vec<Result<GroupStep, RowError>> {
    let mut batch = Batch::new();
    let mut rows = Vec::new();
    for (sequence, draft) in groups.iter().flat_map(Group::running).zip(drafts) {
        let start = if sequence.output().is_empty() { 0 } else { sequence.position() - 1 };
        batch.push_draft(sequence, start..sequence.position(), draft).unwrap();
        let tokens = [&sequence.tokens(), draft.tokens()].concat();
        rows.extend((start + 1..=tokens.len()).map(|end| model(&tokens[..end])));
    }
    sampler.verify_groups(&tensor(rows), &batch, groups, drafts, edits).unwrap()
}

fn drafts(sampler: &Sampler, groups: &[Group], acceptance: Acceptance) -> Vec<Draft> {
    let sequences = groups.iter().flat_map(Group::running);
    sequences.map(|sequence| draft(sampler, sequence, acceptance)).collect()
}

#[test]
fn every_kind_of_group_gives_the_answers_of_plain_decoding_in_one_batch() {
    let kinds = [
        "",
        "n: 3\nprompt_logprobs: 1",
        "n: 2\nbest_of: 4\nfrequency_penalty: 0.5",
        "n: 2\nbeam_width: 3",
        "n: 2\nbanned_strings: [aab]",
        "n: 2\nmirostat: 2\nstop: [bb]",
    ];
    for path in paths() {
        let sampler = toy::sampler(WIDTH).path(path).build();
        let mut groups = kinds.map(|kind| group(&sampler, kind));
        let mut texts = vec![vec![String::new(); 4]; kinds.len()];
        let mut accepted = [0; 6];
        let mut scored = Vec::new();
        while !groups.iter().all(Group::is_finished) {
            let before = groups.clone();
            let drafts = drafts(&sampler, &groups, Acceptance::Match);
            for (at, step) in
                step(&sampler, &mut groups, &drafts, &[], model).into_iter().enumerate()
            {
                let step = step.unwrap();
                accepted[at] += step.accepted;
                scored.extend(step.prompt_logprobs.iter().map(|(position, _)| *position));
                for (number, sample) in &step.samples {
                    texts[at][*number] += &sample.text;
                }
                // A sequence's output starts with its parent's, unless a banned string has taken tokens back.
                assert_eq!(step.parents.len(), groups[at].running().len());
                for (sequence, &parent) in groups[at].running().zip(&step.parents) {
                    let earlier = before[at].running().nth(parent).unwrap().output();
                    assert!(sequence.output().starts_with(earlier) || kinds[at].contains("banned"));
                }
            }
        }
        assert_eq!(scored, [1, 2]);
        assert_eq!(accepted.map(|count| count > 0), [true, true, true, false, false, true]);
        for ((kind, drafted), texts) in kinds.iter().zip(&groups).zip(texts) {
            let mut plain = group(&sampler, &kind.replace("prompt_logprobs: 1", ""));
            toy::run_group(&sampler, &mut plain, model);
            assert_eq!(toy::answers(drafted), toy::answers(&plain), "{kind}");
            for (number, (tokens, text, scored)) in toy::answers(drafted).into_iter().enumerate() {
                assert_eq!(scored, tokens, "{kind}");
                assert!(!drafted.can_stream() || texts[number] == text, "{kind}");
            }
        }
    }
}

#[test]
fn under_rejection_each_sample_gets_what_it_would_alone() {
    let sampler = toy::sampler(WIDTH).build();
    let mut groups = [group(&sampler, "n: 3")];
    while !groups[0].is_finished() {
        let drafts = drafts(&sampler, &groups, Acceptance::Rejection);
        let mut alone = Vec::new();
        for (sequence, draft) in groups[0].running().zip(&drafts) {
            let mut copy = sequence.fork(sequence.stream());
            let samples = verify(&sampler, &mut copy, draft.clone(), model).unwrap().samples;
            alone.extend(samples.into_iter().map(|sample| (sequence.stream() as usize, sample)));
        }
        // The samples that start here share no draft, so each draws one token with its own noise.
        if let Some(first) = groups[0].running().find(|first| first.output().is_empty()) {
            alone.extend(
                [1, 2].map(|number| (number, toy::step(&sampler, &mut first.fork(number as u32)))),
            );
        }
        assert_eq!(
            step(&sampler, &mut groups, &drafts, &[], model).remove(0).unwrap().samples,
            alone
        );
    }
}

#[test]
fn a_prompt_chunk_forks_nothing() {
    let sampler = toy::sampler(WIDTH).build();
    let mut groups = [group(&sampler, "n: 3")];
    let mut batch = Batch::new();
    batch.push(groups[0].running().next().unwrap(), 0..1).unwrap();
    let drafts = [Draft::default()];
    let steps = sampler.verify_groups(&tensor(model(&[1])), &batch, &mut groups, &drafts, &[]);
    assert_eq!(steps.unwrap().remove(0).unwrap().parents, [0]);
    assert_eq!(
        step(&sampler, &mut groups, &drafts, &[], model).remove(0).unwrap().samples.len(),
        3
    );
}

#[test]
fn a_group_with_a_failed_sequence_is_unchanged_and_fails_alone() {
    let sampler = toy::sampler(WIDTH).build();
    let mut groups = ["n: 2\nignore_eos: true", "beam_width: 2", "ignore_eos: true"]
        .map(|kind| group(&sampler, kind));
    let empty = vec![Draft::default(); 3];
    assert!(step(&sampler, &mut groups, &empty, &[], model).iter().all(Result::is_ok));

    // The second sample's distribution is too short, and the first beam has a draft.
    let mut drafts = drafts(&sampler, &groups, Acceptance::Rejection);
    drafts[1] = Draft::new([0]).acceptance(Acceptance::Rejection).with_logits([tensor(&[0f32])]);
    drafts[2] = Draft::new([0]);
    let steps = step(&sampler, &mut groups, &drafts, &[], model);
    assert!(matches!(
        steps[..],
        [Err(RowError::InvalidDraft(_)), Err(RowError::InvalidDraft(_)), Ok(_)]
    ));
    assert!(steps[1].as_ref().unwrap_err().to_string().contains("beam search"));
    assert!(
        groups[..2].iter().flat_map(Group::running).all(|sequence| sequence.output().len() == 1)
    );

    toy::run_group(&sampler, &mut groups[0], model);
    let mut plain = group(&sampler, "n: 2\nignore_eos: true");
    toy::run_group(&sampler, &mut plain, model);
    assert_eq!(toy::answers(&groups[0]), toy::answers(&plain));
}

#[test]
fn edits_for_each_position_reach_beams_and_forks() {
    let sampler = toy::sampler(WIDTH).build();
    let mut groups = ["", "beam_width: 2", "n: 2"].map(|kind| group(&sampler, kind));
    let drafts = [Draft::new([7]), Draft::default(), Draft::new([10])];
    let masks = [7, 8, 9, 10, 11].map(|token| [1u32 << token]);
    let edits: Vec<_> = masks.iter().map(|mask| RowEdits::new().bitmask(mask)).collect();
    step(&sampler, &mut groups, &drafts, &edits, model);
    let outputs: Vec<&[u32]> =
        groups.iter().flat_map(Group::running).map(Sequence::output).collect();
    assert_eq!(outputs, [&[7, 8][..], &[9], &[10, 11], &[10]]);
}

#[test]
fn a_member_that_is_changed_through_running_mut_keeps_its_logprobs_in_step() {
    let sampler = toy::sampler(WIDTH).build();
    let mut own = group(&sampler, "ignore_eos: true");
    let sequence = own.running_mut().next().unwrap();
    let drafted = draft(&sampler, sequence, Acceptance::Match);
    verify(&sampler, sequence, drafted, model).unwrap();
    toy::step(&sampler, sequence);
    sequence.truncate(sequence.output().len() - 1);
    let sample =
        sampler.sample(&tensor(model(&sequence.tokens())), [&*sequence]).unwrap().remove(0);
    sequence.commit(&sample.unwrap()).unwrap();
    toy::run_group(&sampler, &mut own, model);

    let mut plain = group(&sampler, "ignore_eos: true");
    toy::run_group(&sampler, &mut plain, model);
    assert_eq!(toy::answers(&own), toy::answers(&plain));
}

#[test]
fn a_member_that_decides_the_rest_of_its_group_cannot_be_verified_alone() {
    let sampler = toy::sampler(WIDTH).build();
    for kind in ["n: 2", "beam_width: 2"] {
        let mut own = group(&sampler, kind);
        let sequence = own.running_mut().next().unwrap();
        assert_eq!(verify(&sampler, sequence, Draft::default(), model), Err(RowError::NeedsGroup));
        assert!(sequence.output().is_empty());
    }
}
