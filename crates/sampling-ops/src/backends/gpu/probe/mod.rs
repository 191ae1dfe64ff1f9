//! Trying a GPU kernel against the CPU's before it is trusted.
//!
//! The kernel is compiled at run time, by whichever compiler and for whichever card the machine
//! has. So at its first use it runs a fixed batch of jobs on made-up rows, and is refused unless
//! its results agree with the CPU's.

mod effects;

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use sampling_params::plan::{Penalties, Rule, Step};

use super::{Failure, Gpu, Kernel};
use crate::noise::DrawKey;
use crate::program::{
    Backend, Drawn, Few, Goal, Job, Listing, Masks, Outcome, Token, TokenCount, Trial, View, Wants,
};
use crate::{Error, Generator, Logits};

/// The length of a trial row. In f32 every row starts at a multiple of 16 bytes, and in the 16-bit
/// dtypes every other row does not, so both the wide and the narrow loads are tried.
pub(super) const WIDTH: usize = 3004;
/// The number of trial rows. Each plan runs on every row.
pub(super) const ROWS: usize = 4;
/// The token that the trial draft proposes. The trial bitmask always allows it.
const DRAFTED: u32 = 23;
/// The jobs that also run with the goal of a row, which are those of the second and third plans.
const ROW_JOBS: Range<usize> = ROWS..3 * ROWS;
/// How far a logit, a logprob or a probability may be from the CPU's.
const TOLERANCE: f32 = 1e-3;

/// Checks that the kernel agrees with `reference` on jobs that take its primitives, in each dtype.
/// A disagreement is a lasting failure.
pub(super) fn probe(
    kernel: &Arc<dyn Kernel>,
    device: &Device,
    reference: &dyn Backend,
) -> Result<(), Failure> {
    let noise = Generator::new(1, 0, 0, Generator::FIRST_FREE_PURPOSE);
    let logits = trial_logits(&noise)?;
    let bitmask = trial_bitmask(&noise);
    let draft = Tensor::new(vec![1.0 / WIDTH as f32; WIDTH], &Device::Cpu)?;
    let jobs: Vec<Job<'_>> =
        (0..ROWS * PLANS.len()).map(|index| trial_job(index, &bitmask, &draft)).collect();

    let gpu = Gpu(kernel.clone());
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let on_host = logits.to_dtype(dtype)?;
        let wanted = reference.run(&checked(&on_host)?, &jobs, Goal::Token)?;
        let on_device = on_host.to_device(device)?;
        let rows = checked(&on_device)?;
        // One dtype is enough to try the path that leaves the tokens on the device.
        let got = if dtype == DType::F32 {
            submit_and_wait(&gpu, &rows, &jobs)?
        } else {
            gpu.run(&rows, &jobs, Goal::Token)?
        };
        compare(&got, &wanted)?;
    }

    let on_device = logits.to_device(device)?;
    let (on_host, on_device) = (checked(&logits)?, checked(&on_device)?);
    let effects = effects::trial_effects();
    let jobs_with_effects = effects::trial_jobs(&effects, &draft);
    // On CUDA a step of one job takes no copies, and has a first launch of its own.
    let batches = [
        (&jobs[ROW_JOBS], Goal::Row),
        (&jobs_with_effects[..], Goal::Token),
        (&jobs[ROW_JOBS][..1], Goal::Token),
    ];
    for (jobs, goal) in batches {
        compare(&gpu.run(&on_device, jobs, goal)?, &reference.run(&on_host, jobs, goal)?)?;
    }
    Ok(())
}

fn checked(logits: &Tensor) -> Result<Logits<'_>, Error> {
    Logits::from(logits).checked(WIDTH)
}

/// Makes the trial rows. The first has a −∞, the second a NaN and the third a +∞, among random
/// logits. In the fourth, all the logits tie.
pub(super) fn trial_logits(noise: &Generator) -> candle_core::Result<Tensor> {
    let random_logit = |at: usize| 1.5 * noise.exponential(at as u32) as f32 - 3.0;
    let mut values: Vec<f32> = (0..ROWS * WIDTH).map(random_logit).collect();
    values[7] = f32::NEG_INFINITY;
    values[WIDTH + 300] = f32::NAN;
    values[2 * WIDTH + 2999] = f32::INFINITY;
    values[3 * WIDTH..].fill(0.5);
    Tensor::from_vec(values, (ROWS, WIDTH), &Device::Cpu)
}

/// Makes a bitmask that allows about half of the tokens, with [`DRAFTED`] among them.
fn trial_bitmask(noise: &Generator) -> Vec<u32> {
    let words = WIDTH.div_ceil(32) as u32;
    (0..words).map(|at| noise.word(at) | 1 << DRAFTED).collect()
}

const PENALTIES: Penalties = Penalties {
    repetition: 1.5,
    frequency: 0.5,
    presence: 0.0,
    window: 9,
    counts_prompt: true,
    only_recent: None,
};

pub(super) const fn cut(rule: Rule, value: f32) -> Step {
    Step::Cut { rule, value, min_keep: 1 }
}

/// The steps of the trial jobs.
const PLANS: [&[Step]; 9] = [
    &[Step::Greedy],
    &[Step::Temperature(0.8)],
    // This plan leaves a long list whose blocks weigh very differently.
    &[Step::TopK(700)],
    &[Step::Temperature(9.0), Step::TopK(300)],
    &[Step::Penalties(PENALTIES), Step::TopK(40), cut(Rule::TopP, 0.91), cut(Rule::Tfs, 0.95)],
    &[Step::Temperature(0.7), cut(Rule::TopP, 0.803)],
    &[cut(Rule::MinP, 0.001), cut(Rule::TypicalP, 0.6123)],
    &[
        Step::Smoothing { factor: 0.05, curve: 1.0 },
        cut(Rule::TopNSigma, 2.0),
        cut(Rule::TopH, 0.505),
    ],
    // This plan keeps more tokens than the kernel's list can hold.
    &[Step::DynamicTemperature { min: 0.5, max: 1.5, exponent: 1.0 }, Step::TopK(1500)],
];

/// Makes trial job number `index`. The row, the bitmask and the trial repeat every 4, 3 and 7 jobs.
/// Those periods have no common factor, so the jobs meet in many combinations.
fn trial_job<'a>(index: usize, bitmask: &'a [u32], draft: &'a Tensor) -> Job<'a> {
    let row = index % ROWS;
    let plan = index / ROWS;
    let trial = match index % 7 {
        0 => Some(Trial::Standing),
        1 => Some(Trial::Rejection(DRAFTED, Some(draft))),
        2 => Some(Trial::Rejection(1, None)),
        _ => None,
    };
    let given = if matches!(trial, Some(Trial::Standing)) { Some(1) } else { None };
    let bitmask = if index.is_multiple_of(3) { Some(bitmask) } else { None };
    let view = if plan.is_multiple_of(2) { View::RAW } else { View::Processed };
    Job {
        masks: Masks::Edits { allowed: None, bitmask, bias: &[(1, 4.0), (100, 9.0)] },
        counts: &[TokenCount { id: 1, seen: 2, counted: 2, recent: 0 }],
        given,
        trial,
        wants: Wants {
            raw_logprob: true,
            untruncated_logprob: true,
            listing: Some(Listing { view, is_normalized: true, top: 3, named: &[7] }),
            ..Wants::default()
        },
        ..Job::plain(row, PLANS[plan], DrawKey::new(index as u64, 5))
    }
}

/// Runs the jobs through [`Gpu::submit`], and checks that the tokens which stay on the device are
/// those in the records.
fn submit_and_wait(
    gpu: &Gpu,
    rows: &Logits<'_>,
    jobs: &[Job<'_>],
) -> Result<Few<Outcome>, Failure> {
    let tokens: Vec<Token> = (0..jobs.len()).map(Token::OfJob).collect();
    let submitted = gpu.submit(rows, jobs, Goal::Token, (&tokens, None))?;
    // The records are read first. Reading the tokens waits for the device, which would hide a `wait`
    // that fails to.
    let outcomes = (submitted.wait)()?;
    let on_device = submitted.tokens.to_vec1::<u32>()?;
    let recorded = outcomes.iter().map(|outcome| outcome.as_ref().map_or(0, |drawn| drawn.token));
    if !recorded.eq(on_device) {
        return Err(Failure::Lasting("on trial rows its tokens and records differ".into()));
    }
    Ok(outcomes)
}

/// Fails at the first job on which the kernel and the CPU disagree.
fn compare(got: &[Outcome], wanted: &[Outcome]) -> Result<(), Failure> {
    for (got, wanted) in got.iter().zip(wanted) {
        if !agree(got, wanted) {
            let reason = format!("on a trial row it gave {got:?}, and the CPU {wanted:?}");
            return Err(Failure::Lasting(reason));
        }
    }
    Ok(())
}

/// Whether two outcomes are the same fault, or have the same tokens and ranks with close values.
fn agree(got: &Outcome, wanted: &Outcome) -> bool {
    let (Ok(got), Ok(wanted)) = (got, wanted) else {
        return got.as_ref().err() == wanted.as_ref().err();
    };
    let got = numbers_of(got);
    let wanted = numbers_of(wanted);
    got.len() == wanted.len()
        && got.into_iter().zip(wanted).all(|(got, wanted)| is_close(got, wanted))
}

/// Lists an outcome's numbers as pairs of a token or a rank, which must match exactly, and a value,
/// which need only be close.
fn numbers_of(drawn: &Drawn) -> Vec<(u32, f32)> {
    if let Some(row) = &drawn.row {
        return (0..).zip(row.to_vec1().unwrap_or_default()).collect();
    }
    // A logprob that the job did not want is 0 from the CPU kernel, and −∞ from a GPU's.
    let logprobs = [drawn.raw_logprob, drawn.untruncated_logprob];
    let if_wanted = |logprob: f32| if logprob == f32::NEG_INFINITY { 0.0 } else { logprob };
    let mut numbers = Vec::from(logprobs.map(|logprob| (drawn.token, if_wanted(logprob))));
    numbers.push((drawn.token, drawn.entropy));
    numbers.extend(drawn.survivors.iter().flatten().map(|&id| (id, 0.0)));
    if let Some(excess) = drawn.excess {
        numbers.push((0, excess.total as f32));
        numbers.extend(excess.ratio.map(|ratio| (0, ratio as f32)));
    }
    if let Some(standing) = drawn.standing {
        numbers.push((standing.rank.get(), standing.share_before));
    }
    if let Some(scores) = &drawn.scores {
        numbers.push((scores.rank, scores.value));
        numbers.extend(&scores.top);
        numbers.extend(&scores.named);
    }
    numbers
}

pub(super) fn is_close((id, value): (u32, f32), (wanted_id, wanted_value): (u32, f32)) -> bool {
    // Equal infinities need a test of their own, because their difference is NaN.
    id == wanted_id && (value == wanted_value || (value - wanted_value).abs() < TOLERANCE)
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

    /// A wrong kernel, which fills every record with one value and gives 0 for every token.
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
