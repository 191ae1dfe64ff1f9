//! Which kernel runs a row, and sampling in two halves.

use candle_core::{DType, Tensor};
use sampling_engine::filters::{self, PerRow, TokenBias};
use sampling_engine::{LogprobTensors, Pending, Place, RowError, Sampler, SamplingPath, Sequence};
use sampling_ops::test_device;

use crate::{FUSED, has_gpu_kernel, params, samplers, tensor, toy};

const WIDTH: usize = 3000;

/// One of each kind of row: plain, with logprobs, NaN, finished, processed, and tail-free.
fn mixed(sampler: &Sampler) -> (Tensor, Vec<Sequence>) {
    let settings = [
        "",
        "logprobs: 2\nlogprob_token_ids: [9]",
        "",
        "max_tokens: 1",
        "",
        "tfs: 0.9",
        "min_p: 0.01\ntfs: 0.9",
        "top_k: 9\ntfs: 0.9",
    ];
    let sequence = |yaml| {
        sampler.sequence(&params(&format!("seed: 3\ntemperature: 2\n{yaml}")), &[1]).unwrap()
    };
    let mut sequences = Vec::from(settings.map(sequence));
    sequences[3].push(1).unwrap();
    sequences[4].add_processor(|_, _, logits| {
        logits[77] = 99.0;
        Ok(())
    });
    let mut rows: Vec<_> = (0..8).map(|row| toy::logits(&[row], WIDTH)).collect();
    rows[2][5] = f32::NAN;
    (tensor(rows), sequences)
}

#[test]
fn submitting_and_waiting_is_sampling_with_the_tokens_early() {
    for sampler in samplers(WIDTH) {
        let (logits, mut sequences) = mixed(&sampler);
        drop(sampler.submit(&logits, &sequences, &[]).unwrap());
        for rows in [0..8, 0..2, 3..6, 5..6, 3..4, 0..0] {
            let (logits, sequences) =
                (logits.narrow(0, rows.start, rows.len()).unwrap(), &sequences[rows]);
            let (wanted, pending) = (
                sampler.sample(&logits, sequences).unwrap(),
                sampler.submit(&logits, sequences, &[]).unwrap(),
            );
            let tokens: Vec<u32> =
                wanted.iter().map(|row| row.as_ref().map_or(0, |sample| sample.token)).collect();
            // Reading the tokens waits for the device, so doing it first would hide a faulty `wait`.
            let early = pending.tokens().clone();
            assert_eq!(pending.wait(sequences).unwrap(), wanted);
            assert_eq!(early.to_vec1::<u32>().unwrap(), tokens);
        }

        let pending = sampler.submit(&logits, &sequences, &[]).unwrap();
        sequences[0].push(1).unwrap();
        sequences[1].set_params(&params("")).unwrap();
        let rows = pending.wait(&sequences).unwrap();
        assert!(matches!(
            rows[..5],
            [
                Err(RowError::StaleSample),
                Err(RowError::StaleSample),
                Err(RowError::NaN { .. }),
                Err(RowError::Finished(_)),
                Ok(_)
            ]
        ));
    }
}

#[test]
fn only_a_row_with_a_callers_stage_leaves_the_gpu_kernel_and_it_is_counted() {
    let run = |path| {
        let sampler = Sampler::builder(WIDTH).path(path).strict_gpu(true).build();
        let (logits, mut sequences) = mixed(&sampler);
        sequences[0].add_stage(Place::Last, |_| Ok(()));
        let rows = sampler.sample(&logits, &sequences).unwrap().into_iter();
        let counts = sampler.row_counts();
        (
            rows.map(|row| row.map(|sample| sample.token)).collect::<Vec<_>>(),
            (counts.gpu, counts.cpu),
        )
    };
    let ((tokens, counts), on_host) = (run(FUSED), run(SamplingPath::Host));
    assert_eq!((tokens, (0, 7)), on_host);
    assert_eq!(counts, if has_gpu_kernel() { (6, 1) } else { (0, 7) });
}

#[test]
fn draws_in_flight_keep_their_own_results_in_any_order_and_on_any_thread() {
    let [sampler, _] = samplers(WIDTH);
    let sequences = [sampler.sequence(&params("temperature: 0"), &[]).unwrap()];
    let submit = |token: u32| {
        let row: Vec<f32> = (0..WIDTH as u32).map(|id| f32::from(id == token)).collect();
        let logits = crate::on_host(row).to_device(&test_device()).unwrap();
        (token, sampler.submit(&logits, &sequences, &[]).unwrap())
    };
    let check = |(token, pending): (u32, Pending)| {
        assert_eq!(pending.wait(&sequences).unwrap().remove(0).unwrap().token, token);
    };
    // More than the pool of workspaces holds, of which some are dropped while in flight.
    drop((1..40).map(submit).collect::<Vec<_>>());
    (40..80).map(submit).collect::<Vec<_>>().into_iter().rev().for_each(check);
    let (dropped, waited) = (submit(80), submit(81));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            drop(dropped);
            test_device().synchronize().unwrap();
            check(waited);
        });
    });
    check(submit(82));
}

#[test]
fn nothing_to_draw_gives_empty_tensors_on_the_device() {
    let (device, no_rows) = (test_device(), [[0u32; 0]; 0]);
    let cube = tensor(&[[[0f32; 4]; 2]; 3]);
    let (logits, ids) = (cube.get(0).unwrap().narrow(0, 0, 0).unwrap(), tensor(&[[1u32]]));
    let listed = LogprobTensors::new([], &device).unwrap();
    let mut results = vec![
        (listed.ids, vec![0, 1]),
        (listed.values, vec![0, 1]),
        (listed.ranks, vec![0]),
        (filters::top_k(&logits, &PerRow::new(&[], &device).unwrap()).unwrap(), vec![0, 4]),
        (filters::token_mask(&no_rows, 4, &device).unwrap(), vec![0, 4]),
        (filters::token_counts(&no_rows, 4, &device).unwrap(), vec![0, 4]),
        (filters::repeat_lengths(&no_rows, &[], 4, &device).unwrap(), vec![0, 4]),
        (filters::count_padded_ids(&ids.narrow(0, 0, 0).unwrap(), 4).unwrap(), vec![0, 4]),
    ];
    let bias = TokenBias::new(&[[(0, 0.0)]; 0], 4, &device).unwrap();
    results.push((filters::logit_bias(&logits, &bias).unwrap(), vec![0, 4]));
    for sampler in samplers(4) {
        for logits in [&logits, &cube.narrow(1, 0, 0).unwrap()] {
            results.push((sampler.submit(logits, [], &[]).unwrap().tokens().clone(), vec![0]));
            results
                .push((sampler.distribution(logits, [], &[]).unwrap().probabilities, vec![0, 4]));
            results.push((
                sampler.project(logits, &tensor(&[[0f32; 4]; 4]), None).unwrap(),
                vec![0, 4],
            ));
        }
    }
    for (result, dims) in results {
        assert!(result.dims() == dims && result.device().same_device(&device), "{result:?}");
    }
}

#[test]
fn more_rows_than_groups_of_threads_each_get_their_own_token() {
    let sampler = Sampler::builder(1100).path(FUSED).build();
    let rows: Vec<Vec<f32>> =
        (0..1100).map(|row| (0..1100).map(|id| f32::from(id == row)).collect()).collect();
    let sequence = sampler.sequence(&params("temperature: 0\nlogit_bias: {0: 0.5}"), &[]).unwrap();
    let samples = sampler.sample(&tensor(rows), vec![&sequence; 1100]).unwrap();
    assert!(samples.into_iter().map(|sample| sample.unwrap().token).eq(0..1100));
}

/// The CPU kernel first sums the far blocks to about 10⁻⁴, which cannot settle these cuts.
#[test]
fn a_top_p_cut_that_the_tail_decides_by_a_hair_is_exact() {
    const WIDTH: usize = 20_000;
    let sampler = Sampler::builder(WIDTH).path(SamplingPath::Host).build();
    // The rough sum's error changes sign along these depths.
    for tail in (0..12).map(|step| -6.0 - step as f32 / 16.0) {
        let mut row = vec![tail; WIDTH];
        row[..4].fill(0.0);
        let total = 4.0 + (WIDTH - 4) as f64 * f64::from(tail / 0.8).exp();
        for (nudge, kept) in [(-1e-5, 2), (1e-5, 3)] {
            let settings = format!("temperature: 0.8\ntop_p: {}", 2.0 / total * (1.0 + nudge));
            let sequence = sampler.sequence(&params(&settings), &[]).unwrap();
            let filtered = sampler.filtered_logits(&tensor(row.as_slice()), [&sequence]).unwrap();
            let logits: Vec<f32> = filtered[0].as_ref().unwrap().to_vec1().unwrap();
            assert_eq!(logits.iter().filter(|logit| logit.is_finite()).count(), kept, "{tail}");
        }
    }
}

/// The CPU kernel cuts such rows without listing them, and guesses a long top-k's end from a sample.
#[test]
fn a_cut_that_keeps_much_of_a_row_is_that_of_the_filters() {
    const WIDTH: usize = 9_001;
    let noise = sampling_engine::Generator::new(1, 0, 0, 16);
    let rows: [fn(u32, f32) -> f32; 4] = [
        |_, _| 1.5,
        |_, u| (u * 4.0).round() / 2.0,
        |id, u| if id / 256 % 3 == 1 { crate::GONE } else { u },
        // Only the sampled tokens are high.
        |id, u| if id % 9 == 0 { 3.0 + u } else { u },
    ];
    for logit in rows {
        let row = crate::on_host(Vec::from_iter(
            (0..WIDTH as u32).map(|id| logit(id, noise.uniform(id) as f32)),
        ));
        for settings in [
            "top_p: 0.7003",
            "top_p: 0.0001\nmin_keep: 40",
            "top_k: 5000",
            "top_p: 0.9001\nmin_p: 0.3\ntemperature: 2\ntemperature_last: true",
        ] {
            let [fused, defined] = [SamplingPath::Host, SamplingPath::Tensor].map(|path| {
                let sampler = Sampler::builder(WIDTH).path(path).build();
                let sequence = sampler
                    .sequence(&params(&format!("seed: 1\nlogit_bias: {{7: -2}}\n{settings}")), &[])
                    .unwrap();
                let token = sampler.sample(&row, [&sequence]).unwrap().remove(0).unwrap().token;
                (token, crate::filtered(&sampler, &row, &sequence, Default::default()))
            });
            assert!(fused == defined, "{settings}");
        }
    }
}

#[test]
fn a_rows_result_depends_on_neither_its_alignment_nor_its_padding_nor_its_batch() {
    const WIDTH: usize = 2311;
    let sampler = Sampler::builder(WIDTH).path(FUSED).build();
    let sequences = [
        "temperature: 0",
        "temperature: 0.8\nlogprobs: 3",
        "temperature: 1.3\ntop_p: 0.9\nlogprobs: 1\nlogprobs_mode: processed_logprobs",
        "top_k: 40\nrepetition_penalty: 1.4\nlogit_bias: {0: 2, 2310: 3}",
        "typical_p: 0.8\nmirostat: 2",
    ]
    .map(|yaml| {
        sampler.sequence(&params(&format!("seed: 8\n{yaml}")), &[2309, 7, 255, 256]).unwrap()
    });
    let row = crate::on_host(toy::logits(&[3], WIDTH));
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let alone = crate::uploaded(&row.to_dtype(dtype).unwrap());
        let wanted = sequences.each_ref().map(|it| sampler.sample(&alone, [it]).unwrap().remove(0));
        for (before, after) in [(0, 1), (1, 0), (2, 5), (4, 250), (8, 9)] {
            let padding = |width: usize| crate::on_host(vec![f32::NAN; width]);
            let padded = Tensor::cat(&[padding(before), row.clone(), padding(after)], 0).unwrap();
            let rows = crate::stacked(vec![padded.to_dtype(dtype).unwrap(); 5])
                .narrow(1, before, WIDTH + after)
                .unwrap();
            assert_eq!(
                sampler.sample(&rows, &sequences).unwrap(),
                wanted,
                "{dtype:?} {before} {after}"
            );
        }
    }
}

#[cfg(feature = "emulator")]
#[test]
fn the_gpu_kernel_reads_a_real_row_about_once_on_many_groups_with_little_scratch() {
    use sampling_ops::backend::take_emulated_work;

    let logits = crate::real_logits("xlmr").to_dtype(DType::BF16).unwrap();
    let chat =
        "top_k: 40\ntop_p: 0.95\nmin_p: 0.05\nrepetition_penalty: 1.1\nfrequency_penalty: 0.1";
    for (settings, most_reads) in [
        ("top_k: 1", 1.15),
        ("", 1.15),
        ("min_p: 0.05", 1.15),
        ("top_k: 40\ntop_p: 0.95", 1.15),
        (chat, 1.15),
        ("top_p: 0.95", 1.3),
    ] {
        let params = params(&format!("seed: 1\ntemperature: 0.8\n{settings}"));
        for width in [131_072, 250_002] {
            let sampler = Sampler::builder(width).path(FUSED).build();
            let mut sequence = sampler.sequence(&params, &[]).unwrap();
            (0..512).for_each(|at| sequence.push(at * at % 131_071).unwrap());
            for row in 0..logits.dim(0).unwrap() {
                take_emulated_work();
                sampler.sample(&logits.get(row).unwrap(), [&sequence]).unwrap().remove(0).unwrap();
                let work = take_emulated_work();
                assert!(
                    work.loads as f64 <= most_reads * width as f64,
                    "{settings}, row {row} of {width}: {work:?}"
                );
                // The scratch is a tenth of the row, and the log of a search.
                let most_scratch = 2 * width / 10 + (32 << 10);
                assert!(work.first_groups >= 128 && work.scratch_bytes <= most_scratch, "{work:?}");
            }
        }
    }
}
