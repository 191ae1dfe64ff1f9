//! Trying the filters' build of a GPU kernel against the CPU's before it is trusted, as
//! [`super::super::probe`] does for the steps' build.

use candle_core::{DType, Device, Result, Tensor};
use sampling_params::plan::Rule;

use super::super::Failure;
use super::super::probe::{ROWS, WIDTH, is_close, trial_logits};
use crate::noise::DrawKey;
use crate::program::Effect;
use crate::program::filter::{FilterCall, FilterKernel, FilterOp, Output, Outputs, TableRule};
use crate::program::op::{Cut, Op};
use crate::program::stages::cut_of;
use crate::{Error, Generator};

/// The number of trial calls, which [`run_trial`] numbers from 0.
const TRIALS: usize = 8;
/// The number of ids in each row's list.
const IDS: usize = 600;
const RANGES: Effect = Effect::KeepRanges([0..1000, 2000..u32::MAX]);

/// Checks that `kernel` agrees with `reference` on calls that take each of the filters' ops and outputs.
/// A disagreement is a lasting failure.
pub(super) fn probe(
    kernel: &dyn FilterKernel,
    device: &Device,
    reference: &dyn FilterKernel,
) -> std::result::Result<(), Failure> {
    let on_host = Inputs::new(&Device::Cpu)?;
    let on_device = Inputs::new(device)?;
    for trial in 0..TRIALS {
        let wanted = numbers_of(run_trial(trial, reference, &on_host)?)?;
        let got = numbers_of(run_trial(trial, kernel, &on_device)?)?;
        let agrees = |at: usize| {
            let (got, wanted) = (got[at], wanted[at]);
            is_close(got, wanted) || (got.1.is_nan() && wanted.1.is_nan())
        };
        if let Some(at) = (0..wanted.len()).find(|&at| !agrees(at)) {
            return Err(Failure::Lasting(format!(
                "at place {at} of trial filter {trial} it gave {:?}, and the CPU {:?}",
                got[at], wanted[at]
            )));
        }
    }
    Ok(())
}

/// The tensors that the trial calls read.
struct Inputs {
    logits: Tensor,
    /// The logits in bf16, from the second row on and then the first.
    other_logits: Tensor,
    /// A count from 0 to 3 for each token.
    counts: Tensor,
    /// A u8 mask of a quarter of the tokens.
    mask: Tensor,
    /// `[ROWS, IDS]` in i64, of which some are outside the vocabulary.
    ids: Tensor,
}

impl Inputs {
    fn new(device: &Device) -> Result<Self> {
        let noise = Generator::new(2, 0, 0, Generator::FIRST_FREE_PURPOSE);
        let words = |count: usize| (0..count as u32).map(|at| noise.word(at));
        let logits = trial_logits(&noise)?;
        let counts = Tensor::from_iter(words(WIDTH).map(|word| word % 4), &Device::Cpu)?;
        let ids = words(ROWS * IDS).map(|word| i64::from(word) % (WIDTH as i64 + 100) - 50);
        Ok(Self {
            other_logits: logits.roll(-1, 0)?.to_dtype(DType::BF16)?.to_device(device)?,
            logits: logits.to_device(device)?,
            mask: counts.eq(1u32)?.to_device(device)?,
            counts: counts.to_device(device)?,
            ids: Tensor::from_vec(ids.collect(), (ROWS, IDS), device)?,
        })
    }
}

/// Runs trial call number `trial` on `kernel`.
fn run_trial(
    trial: usize,
    kernel: &dyn FilterKernel,
    inputs: &Inputs,
) -> std::result::Result<Outputs, Error> {
    use FilterOp::{EditByTable, Shared};

    let mut call = FilterCall::new(&inputs.logits)?;
    let other_logits = call.add_table(&inputs.other_logits)?;
    let counts = call.add_table(&inputs.counts)?.of_row(0);
    let mask = call.add_table(&inputs.mask)?.of_row(0);
    let ids = call.add_table(&inputs.ids)?;
    let keys: Vec<DrawKey> = (0..ROWS).map(|row| DrawKey::new(row as u64, 5)).collect();

    for (row, program) in call.programs.iter_mut().enumerate() {
        match trial {
            // This program leaves a short list.
            0 => program.extend([
                EditByTable(counts, TableRule::Counts { frequency: 0.5, presence: 0.25 }),
                Shared(Op::Divide(0.7)),
                Shared(Op::Keep(Cut::Count, 300)),
                FilterOp::PenalizeIds { ids: ids.of_row(row), length: IDS, penalty: 1.5 },
                EditByTable(mask, TableRule::Ban),
                Shared(Op::Keep(cut_of(Rule::TopP, 0.803), 2)),
            ]),
            // This program leaves a wide row.
            1 => program.extend([
                FilterOp::PenalizeIds { ids: ids.of_row(row), length: IDS, penalty: 1.5 },
                Shared(Op::Effect(&RANGES)),
                Shared(Op::Effect(&Effect::PreferFrom(2990))),
                FilterOp::RemoveLeaders { probability: 0.02, min_keep: 1, spared: mask },
            ]),
            2 => program.extend([
                FilterOp::Guide { unconditional: other_logits.of_row(row), scale: 1.5 },
                Shared(Op::Repair),
            ]),
            // The rows have more survivors than the kernel's list can hold.
            3 => program.push(Shared(Op::Keep(Cut::Curvature(0.9), 1))),
            _ => {}
        }
    }
    let output = match trial {
        0..4 => Output::Logits,
        4 => Output::Probabilities,
        5 => Output::Token(&keys),
        6 => Output::Ranks(1100),
        _ => Output::Logprobs { ids, count: IDS },
    };
    Ok(kernel.filter(&call, output)?)
}

/// Reads outputs back, as pairs of an id, which must match exactly, and a value, which need only be
/// close.
fn numbers_of(outputs: Outputs) -> Result<Vec<(u32, f32)>> {
    let mut numbers = Vec::new();
    if let Some(ids) = outputs.ids {
        numbers.extend(ids.to_vec1()?.into_iter().map(|id| (id, 0.0)));
    }
    if let Some(floats) = outputs.floats {
        numbers.extend(floats.to_vec1()?.into_iter().map(|value| (0, value)));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Cpu;

    /// A wrong kernel, which runs none of the ops.
    struct Idle;

    impl FilterKernel for Idle {
        fn filter(&self, call: &FilterCall<'_>, output: Output<'_>) -> Result<Outputs> {
            let mut idle = FilterCall::new(&call.logits)?;
            idle.tables = call.tables.clone();
            Cpu.filter(&idle, output)
        }
    }

    fn verdict(kernel: &dyn FilterKernel) -> Option<String> {
        match probe(kernel, &Device::Cpu, &Cpu) {
            Ok(()) => None,
            Err(Failure::Lasting(reason)) => Some(format!("lasting: {reason}")),
            Err(Failure::Passing(reason)) => Some(format!("passing: {reason}")),
        }
    }

    #[test]
    fn a_kernel_that_runs_no_op_is_refused() {
        let reason = verdict(&Idle).unwrap();
        assert!(reason.starts_with("lasting: at place 0 of trial filter 0 it gave"), "{reason}");
    }

    #[cfg(feature = "emulator")]
    #[test]
    fn the_emulated_kernel_passes_the_probe_of_the_filters() {
        let emulator = super::super::super::emulator::Emulator::from_environment();
        for _ in 0..3 {
            assert_eq!(verdict(&super::super::GpuFilters(std::sync::Arc::new(emulator))), None);
        }
    }

    #[cfg(any(feature = "cuda", feature = "metal"))]
    #[test]
    fn the_real_kernel_passes_the_probe_of_the_filters() {
        assert_eq!(super::super::GpuFilters::of(&crate::test_device(), &Cpu).err(), None);
    }
}
