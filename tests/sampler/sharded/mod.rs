//! A vocabulary split between ranks.

mod scenarios;
pub mod threads;

use candle_core::Tensor;
use sampling_engine::sharded::{Collective, ShardedSampler};
use sampling_engine::speculation::{Acceptance, Draft, Relaxed};
use sampling_engine::{
    Batch, Distribution, Error, FinishReason, Progress, RowEdits, RowError, Sampler, Stopper,
};

use crate::{params, tensor, toy};
use threads::{Threads, on_ranks};

fn every_scenario(mut collective: impl Collective) {
    scenarios::random_plans(&mut collective);
    scenarios::real_workloads(&mut collective);
    scenarios::ties_go_to_the_lowest_global_id(&mut collective);
}

#[test]
fn every_rank_gets_what_the_plain_sampler_does() {
    on_ranks(3, every_scenario);
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "run it under mpirun, with at least two ranks"]
fn under_mpi() {
    let universe = std::mem::ManuallyDrop::new(mpi::initialize().unwrap());
    every_scenario(sampling_engine::sharded::Mpi(universe.world()));
    // After a panic, finalising would wait for the other ranks for ever.
    drop(std::mem::ManuallyDrop::into_inner(universe));
}

#[test]
#[ignore = "it starts 64 threads, and prints figures for the manual"]
fn with_many_ranks() {
    [8, 64]
        .into_iter()
        .for_each(|ranks| drop(on_ranks(ranks, |mut rank| scenarios::real_workloads(&mut rank))));
}

/// Two ranks with 20 tokens each.
fn halves<T: Send>(work: impl Fn(usize, ShardedSampler<'_>) -> T + Sync) -> Vec<T> {
    on_ranks(2, |threads: Threads| {
        let rank = threads.rank();
        work(
            rank,
            ShardedSampler::new(
                toy::sampler(40).path(crate::FUSED).build(),
                threads,
                20 * rank..20 * (rank + 1),
            )
            .unwrap(),
        )
    })
}

#[test]
fn groups_and_prompt_logprobs_match_and_unseeded_requests_share_a_seed() {
    let seeds = halves(|rank, mut sharded| {
        let requests = [
            "n: 2\nbest_of: 3\nprompt_logprobs: 2",
            "beam_width: 3\nlogprobs: 1",
            "stop: ba\nregex: '[ab]+'",
        ];
        let mut groups = requests.map(|yaml| {
            sharded.group(&params(&format!("max_tokens: 6\n{yaml}")), &[3, 25, 1]).unwrap()
        });
        let seeds: Vec<u64> =
            groups.iter().flat_map(|group| group.running().map(|first| first.seed())).collect();
        let mut plain = groups.clone();
        while !groups.iter().all(|group| group.is_finished()) {
            let (mut batch, mut rows) = (Batch::new(), Vec::new());
            for sequence in groups.iter().flat_map(|group| group.running()) {
                batch.push(sequence, 0..sequence.position()).unwrap();
                rows.extend(
                    (1..=sequence.position()).map(|end| toy::logits(&sequence.tokens()[..end], 40)),
                );
            }
            let logits = tensor(rows);
            let wanted = sharded.sampler().step_groups(&logits, &batch, &mut plain, &[]).unwrap();
            let got = sharded
                .step_groups(&logits.narrow(1, 20 * rank, 20).unwrap(), &batch, &mut groups, &[])
                .unwrap();
            for (got, wanted) in
                got.into_iter().map(Result::unwrap).zip(wanted.into_iter().map(Result::unwrap))
            {
                assert_eq!(
                    (got.parents, got.prompt_logprobs.len()),
                    (wanted.parents, wanted.prompt_logprobs.len())
                );
                got.prompt_logprobs
                    .iter()
                    .zip(&wanted.prompt_logprobs)
                    .for_each(|(a, b)| scenarios::assert_close(&a.1, &b.1));
            }
        }
        let outputs = |groups: &[sampling_engine::Group]| -> Vec<Vec<u32>> {
            groups
                .iter()
                .flat_map(|group| group.completions())
                .map(|done| done.sequence().output().to_vec())
                .collect()
        };
        assert_eq!((outputs(&groups), outputs(&groups).len()), (outputs(&plain), 4));
        seeds
    });
    assert!(seeds[0] == seeds[1] && seeds[0][0] != seeds[0][1]);
}

#[test]
fn a_rows_error_on_one_rank_is_its_error_on_all() {
    struct FailsIf(bool);
    impl Stopper for FailsIf {
        fn check(&self, _: &Progress<'_>) -> Option<FinishReason> {
            assert!(!self.0, "oops");
            None
        }
    }
    let results = halves(|rank, mut sharded| {
        let mut sequences = vec![sharded.sequence(&params("temperature: 0"), &[1]).unwrap(); 7];
        let (mut rows, mut edits) = ([[0f32; 20]; 7], [RowEdits::new(); 7]);
        if rank == 1 {
            (rows[0][5], edits[1]) = (f32::NAN, RowEdits::new().bias(&[(99, 1.0)]));
        }
        sequences[2]
            .add_processor(move |_, _, _| if rank == 1 { Err("no".into()) } else { Ok(()) });
        sequences[3].add_stopper(FailsIf(rank == 0));
        for (sequence, favourite) in [(4, rank), (5, 33)] {
            sequences[sequence].add_processor(move |_, _, logits| {
                logits[favourite] = 9.0;
                Ok(())
            });
        }
        let samples = sharded.step(&tensor(&rows), &mut sequences, &edits).unwrap();
        assert!(sequences.iter().map(|sequence| sequence.output().len()).eq([0, 0, 0, 0, 0, 1, 1]));
        samples.into_iter().map(|row| row.map(|sample| sample.token)).collect::<Vec<_>>()
    });
    assert_eq!(results[0], results[1]);
    assert!(matches!(results[0][..], [Err(RowError::NaN { token: 25, .. }), .., Ok(33), Ok(0)]));
    for (row, message) in [
        (1, "rank 1: the step's bias has token id 99"),
        (2, "rank 1: a logits processor failed: no"),
        (3, "rank 0: a stopper"),
        (4, "another token"),
    ] {
        assert!(
            results[0][row].as_ref().unwrap_err().to_string().contains(message),
            "{:?}",
            results[0][row]
        );
    }
}

#[test]
fn ranks_that_disagree_get_an_error_and_can_go_on() {
    halves(|rank, mut sharded| {
        let mut try_with = |settings: &str, rows: usize, width: usize| {
            let mut sequences =
                vec![sharded.sampler().sequence(&params(settings), &[1]).unwrap(); rows];
            let logits = tensor(vec![vec![0f32; width]; 2]).narrow(0, 0, rows);
            let result = sharded.step(&logits.unwrap(), &mut sequences, &[]).map(drop);
            assert!(
                sequences.iter().all(|sequence| sequence.output().is_empty() == result.is_err())
            );
            result
        };
        for (result, message) in [
            (try_with("seed: 1", rank, 20), "batches of different sizes"),
            (try_with("", 1, 20), "other settings, seeds or tokens for row 0"),
            (try_with(["seed: 1", "seed: 1\ntop_k: 3"][rank], 1, 20), "other settings"),
            (
                try_with("seed: 1", 1, 20 - rank),
                ["the call failed on rank 1", "19 column(s)"][rank],
            ),
        ] {
            assert!(
                result.as_ref().is_err_and(|error| error.to_string().contains(message)),
                "{result:?}"
            );
        }
        assert!(try_with("seed: 1", 2, 20).is_ok() && try_with("seed: 1", 0, 20).is_ok());
    });
}

#[test]
fn a_layout_that_does_not_add_up_is_refused_on_every_rank() {
    for (sizes, columns) in [
        ([9, 9], [0..4, 5..9]),
        ([9, 9], [0..5, 4..9]),
        ([9, 9], [0..4, 4..8]),
        ([9, 8], [0..4, 4..9]),
    ] {
        on_ranks(2, |threads| {
            let rank = threads.rank();
            let error =
                ShardedSampler::new(Sampler::new(sizes[rank]), threads, columns[rank].clone())
                    .unwrap_err();
            assert!(matches!(error, Error::Params(_) | Error::RanksDisagree { .. }), "{error}");
        });
    }
}

#[test]
fn verifying_submitting_projecting_and_distributions_match_the_plain_samplers() {
    halves(|rank, mut sharded| {
        let own = |logits: &Tensor| logits.narrow(1, 20 * rank, 20).unwrap();
        let start =
            sharded.sequence(&params("seed: 2\ntop_k: 6\npresence_penalty: 1"), &[3]).unwrap();
        let mut plain = start.clone();
        let rows = (0..4).map(|_| {
            let row = toy::logits(&plain.tokens(), 40);
            sharded.sampler().step(&tensor(row.clone()), [&mut plain]).unwrap().remove(0).unwrap();
            row
        });
        let logits = tensor(rows.collect::<Vec<_>>());
        for acceptance in
            [Acceptance::Match, Acceptance::Rejection, Acceptance::Relaxed(Relaxed::default())]
        {
            let drafts =
                [Draft::new([plain.output()[0], plain.output()[1], 39]).acceptance(acceptance)];
            let (mut batch, mut whole, mut split) = (Batch::new(), start.clone(), start.clone());
            batch.push_draft(&start, 0..1, &drafts[0]).unwrap();
            let wanted = sharded.sampler().verify(&logits, &batch, [&mut whole], &drafts).unwrap();
            assert_eq!(
                sharded.verify(&own(&logits), &batch, [&mut split], &drafts, &[]).unwrap(),
                wanted
            );

            let mut groups = [0, 1].map(|_| sharded.group(&params("seed: 2\nn: 3"), &[3]).unwrap());
            let [whole, split] = &mut groups;
            let wanted =
                sharded.sampler().verify_groups(&logits, &batch, [whole], &drafts, &[]).unwrap();
            assert!(wanted[0].as_ref().unwrap().samples.len() >= 3);
            assert_eq!(
                sharded.verify_groups(&own(&logits), &batch, [split], &drafts, &[]).unwrap(),
                wanted
            );
        }

        let sequences = [&start; 4];
        let wanted = sharded.sampler().sample(&logits, sequences).unwrap();
        let pending = sharded.submit(&own(&logits), sequences, &[]).unwrap();
        assert!(
            wanted
                .iter()
                .flatten()
                .map(|it| it.token)
                .eq(pending.tokens().to_vec1::<u32>().unwrap())
        );
        assert_eq!(pending.wait(sequences).unwrap(), wanted);

        let values = |distribution: Distribution| distribution.logits.to_vec2::<f32>().unwrap();
        let wanted = sharded.sampler().distribution(&logits, sequences, &[]).unwrap();
        assert_eq!(
            values(sharded.distribution(&own(&logits), sequences, &[]).unwrap()),
            values(wanted)
        );

        let (hidden, embedding) =
            (tensor(&[[1f32, 2.0, 0.0, 0.0]]), logits.t().unwrap().contiguous().unwrap());
        let wanted = own(&sharded.sampler().project(&hidden, &embedding, None).unwrap());
        let got =
            sharded.project(&hidden, &embedding.narrow(0, 20 * rank, 20).unwrap(), None).unwrap();
        assert_eq!(got.to_vec2::<f32>().unwrap(), wanted.to_vec2::<f32>().unwrap());
    });
}

#[test]
fn a_batch_processor_that_fails_on_one_rank_fails_the_call_on_all_and_they_go_on() {
    on_ranks(2, |threads| {
        let rank = threads.rank();
        let sampler =
            Sampler::builder(40).batch_processor(move |logits, sequences| {
                match sequences[0].seed() {
                    0 if rank == 1 => candle_core::bail!("no"),
                    _ => Ok(logits.clone()),
                }
            });
        let mut sharded =
            ShardedSampler::new(sampler.build(), threads, 20 * rank..20 * (rank + 1)).unwrap();
        let [failed, next] = [0, 1].map(|seed| {
            // The second sequence's prompt is scored in rounds that come after the processor.
            let sequences = ["", "prompt_logprobs: 1"].map(|more| {
                sharded.sequence(&params(&format!("seed: {seed}\n{more}")), &[1, 2]).unwrap()
            });
            let mut batch = Batch::new();
            sequences.iter().for_each(|sequence| batch.push(sequence, 0..2).unwrap());
            sharded.sample_batch(&crate::on_host(&[[0f32; 20]; 4]), &batch, &sequences, &[])
        });
        assert!(
            failed.unwrap_err().to_string().contains(["failed on rank 1", "no"][rank])
                && next.is_ok()
        );
    });
}
