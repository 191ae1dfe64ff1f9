//! Trying a kernel against the CPU's before it is trusted.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use sampling_params::plan::{Penalties, Rule, Step};

use super::{Failure, Gpu, Kernel};
use crate::noise::DrawKey;
use crate::program::{
    Backend, Drawn, Goal, Job, Listing, Masks, Outcome, Token, TokenCount, Trial, View, Wants,
};
use crate::{Generator, Logits};

/// Its rows are aligned in f32, and every other one is not in the narrower dtypes.
const WIDTH: usize = 3004;

/// Whether the kernel agrees with `reference` on rows that take each of its primitives, in each dtype.
pub(super) fn probe(
    kernel: &Arc<dyn Kernel>,
    device: &Device,
    reference: &dyn Backend,
) -> Result<(), Failure> {
    let noise = Generator::new(1, 0, 0, Generator::FIRST_FREE_PURPOSE);
    let mut values: Vec<f32> =
        (0..4 * WIDTH as u32).map(|at| 1.5 * noise.exponential(at) as f32 - 3.0).collect();
    (values[7], values[WIDTH + 300], values[2 * WIDTH + 2999]) =
        (f32::NEG_INFINITY, f32::NAN, f32::INFINITY);
    values[3 * WIDTH..].fill(0.5);

    let cut = |rule: Rule, value: f32| Step::Cut { rule, value, min_keep: 1 };
    let (repetition, frequency, presence) = (1.5, 0.5, 0.0);
    let penalties = Penalties {
        repetition,
        frequency,
        presence,
        window: 9,
        counts_prompt: true,
        only_recent: None,
    };
    let smoothing = Step::Smoothing { factor: 0.05, curve: 1.0 };
    let plans: [&[Step]; 9] = [
        &[Step::Greedy],
        &[Step::Temperature(0.8)],
        // A long list whose blocks weigh very differently.
        &[Step::TopK(700)],
        &[Step::Temperature(9.0), Step::TopK(300)],
        &[Step::Penalties(penalties), Step::TopK(40), cut(Rule::TopP, 0.91), cut(Rule::Tfs, 0.95)],
        &[Step::Temperature(0.7), cut(Rule::TopP, 0.803)],
        &[cut(Rule::MinP, 0.001), cut(Rule::TypicalP, 0.6123)],
        &[smoothing, cut(Rule::TopNSigma, 2.0), cut(Rule::TopH, 0.505)],
        &[Step::DynamicTemperature { min: 0.5, max: 1.5, exponent: 1.0 }, Step::TopK(1500)],
    ];
    let bitmask: Vec<u32> =
        (0..WIDTH.div_ceil(32) as u32).map(|at| noise.word(at) | 1 << 23).collect();
    let draft = Tensor::new(vec![1.0 / WIDTH as f32; WIDTH], &Device::Cpu)?;
    let job = |index: usize| {
        let trials =
            [Trial::Standing, Trial::Rejection(23, Some(&draft)), Trial::Rejection(1, None)];
        let trial = trials.get(index % 7).copied();
        let view = [View::RAW, View::Processed][index / 4 % 2];
        let listing = Listing { view, is_normalized: true, top: 3, named: &[7] };
        let bitmask = index.is_multiple_of(3).then_some(&bitmask[..]);
        Job {
            masks: Masks::Edits { allowed: None, bitmask, bias: &[(1, 4.0)] },
            counts: &[TokenCount { id: 1, seen: 2, counted: 2, recent: 0 }],
            given: matches!(trial, Some(Trial::Standing)).then_some(1),
            trial,
            wants: Wants {
                raw_logprob: true,
                untruncated_logprob: true,
                listing: Some(listing),
                ..Wants::default()
            },
            ..Job::plain(index % 4, plans[index / 4], DrawKey::new(index as u64, 5))
        }
    };
    let jobs: Vec<Job<'_>> = (0..4 * plans.len()).map(job).collect();

    let gpu = Gpu(kernel.clone());
    let logits = Tensor::from_vec(values, (4, WIDTH), &Device::Cpu)?;
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let logits = logits.to_dtype(dtype)?;
        let wanted = reference.run(&Logits::from(&logits).checked(WIDTH)?, &jobs, Goal::Token)?;
        let logits = logits.to_device(device)?;
        let rows = Logits::from(&logits).checked(WIDTH)?;
        let got = if dtype == DType::F32 {
            // Reading the tokens first would wait for the device, and hide a `wait` that does not.
            let submitted =
                gpu.submit(&rows, &jobs, &Vec::from_iter((0..jobs.len()).map(Token::OfJob)))?;
            let got = (submitted.wait)()?;
            let tokens = got.iter().map(|outcome| outcome.as_ref().map_or(0, |drawn| drawn.token));
            if !tokens.eq(submitted.tokens.to_vec1::<u32>()?) {
                return Err(Failure::Lasting("on trial rows its tokens and records differ".into()));
            }
            got
        } else {
            gpu.run(&rows, &jobs, Goal::Token)?
        };
        compare(&got, &wanted)?;
    }

    let on_device = logits.to_device(device)?;
    let [wanted, got] = [(reference, &logits), (&gpu, &on_device)].map(|(backend, logits)| {
        backend.run(&Logits::from(logits).checked(WIDTH)?, &jobs[4..12], Goal::Row)
    });
    compare(&got?, &wanted?)
}

fn compare(got: &[Outcome], wanted: &[Outcome]) -> Result<(), Failure> {
    match got.iter().zip(wanted).find(|(got, wanted)| !agree(got, wanted)) {
        Some((got, wanted)) => {
            Err(Failure::Lasting(format!("on a trial row it gave {got:?}, and the CPU {wanted:?}")))
        }
        None => Ok(()),
    }
}

fn agree(got: &Outcome, wanted: &Outcome) -> bool {
    let (Ok(got), Ok(wanted)) = (got, wanted) else {
        return got.as_ref().err() == wanted.as_ref().err();
    };
    let values = |drawn: &Drawn| {
        if let Some(row) = &drawn.row {
            return (0..).zip(row.to_vec1().unwrap_or_default()).collect();
        }
        let own = [(drawn.token, drawn.raw_logprob), (drawn.token, drawn.untruncated_logprob)];
        let listed = drawn.scores.iter().flat_map(|scores| {
            [&[(scores.rank, scores.value)], &scores.top[..], &scores.named].concat()
        });
        let standing = drawn.standing.map(|it| (it.rank.get(), it.share_before));
        own.into_iter().chain(standing).chain(listed).collect::<Vec<(u32, f32)>>()
    };
    let (got, wanted) = (values(got), values(wanted));
    let is_close = |(got, wanted): (&(u32, f32), &(u32, f32))| {
        got == wanted || (got.0 == wanted.0 && (got.1 - wanted.1).abs() < 1e-3)
    };
    got.len() == wanted.len() && got.iter().zip(&wanted).all(is_close)
}

#[cfg(test)]
mod tests {
    use super::super::{Launch, Queued};
    use super::*;
    use crate::backends::router::HOST;

    fn verdict(kernel: impl Kernel + 'static) -> Result<(), String> {
        let kernel: Arc<dyn Kernel> = Arc::new(kernel);
        probe(&kernel, &Device::Cpu, &HOST).map_err(|failure| match failure {
            Failure::Lasting(reason) => format!("lasting: {reason}"),
            Failure::Passing(reason) => format!("passing: {reason}"),
        })
    }

    /// Writes one value over every record, and 0 for every token.
    struct Constant(f32);

    impl Kernel for Constant {
        fn launch(&self, launch: Launch) -> candle_core::Result<Queued> {
            let kept =
                launch.kept.map(|(dtype, length)| Tensor::zeros(length, dtype, &Device::Cpu));
            let records = vec![self.0; launch.records_len];
            Ok(Queued { kept: kept.transpose()?, records: Box::new(|| Ok(records)) })
        }
    }

    #[test]
    fn a_kernel_that_is_wrong_or_runs_nothing_is_refused() {
        for value in [0.0, crate::program::record::NEEDS_HOST] {
            let reason = verdict(Constant(value)).unwrap_err();
            assert!(reason.starts_with("lasting: on a trial row it gave"), "{reason}");
        }
    }

    #[cfg(feature = "emulator")]
    #[test]
    fn the_emulated_kernel_passes_the_probe_in_several_thread_orders() {
        for _ in 0..3 {
            assert_eq!(verdict(super::super::emulator::Emulator::from_environment()), Ok(()));
        }
    }

    #[cfg(any(feature = "cuda", feature = "metal"))]
    #[test]
    fn the_real_kernel_passes_the_probe() {
        assert_eq!(super::super::cache::kernel_of(&crate::test_device(), &HOST).err(), None);
    }
}
