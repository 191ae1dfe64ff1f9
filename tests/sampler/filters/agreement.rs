//! Each filter's kernel gives what its plain form gives, alone and anywhere in a chain.

use std::cell::Cell;

use candle_core::{DType, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::TestCaseResult;
use sampling_engine::filters::Chain;
use sampling_reference::strategies::dtypes;
use sampling_reference::{check, values};

use super::inputs::{ANYWHERE, AT_START, Inputs};
use crate::{GONE, is_emulated, real_logits};

/// A token may fall on the other side of a cut if it would with the cut's value moved by this share.
const NEAR_TIE: f32 = 2e-4;

/// Batches at the borders of vectors, of blocks, of the GPU kernel's list, and of the tiles that it writes.
pub fn shapes() -> impl Strategy<Value = (usize, usize)> {
    (1..4usize, select(vec![1, 2, 3, 5, 9, 40, 65, 255, 256, 257, 600, 1025, 2049, 3100]))
}

pub fn is_close(got: f32, wanted: f32) -> bool {
    (got.is_nan() && wanted.is_nan())
        || approx::relative_eq!(got, wanted, epsilon = 2e-4, max_relative = 2e-4)
}

/// Compares results, and counts how many needed a near-tie as their excuse.
#[derive(Default)]
struct Judge {
    compared: Cell<usize>,
    excused: Cell<usize>,
}

impl Judge {
    /// Checks `got` against the plain form of the filter that `name` and `seed` give, applied to `before`.
    fn compare(&self, got: &Tensor, before: &Tensor, (name, seed): (&str, u64)) -> TestCaseResult {
        prop_assert_eq!((got.dtype(), got.dims()), (DType::F32, before.dims()));
        prop_assert!(got.device().same_device(before.device()));
        let flat = |logits: &Tensor| values(&logits.flatten_all().unwrap());
        let plain = |nudge: f32| {
            let chain =
                Inputs::new(seed, before.dims2().unwrap(), nudge).append(Chain::new(), name);
            flat(&chain.apply_plain(before).unwrap())
        };
        let got = flat(got);
        let wanted = plain(1.0);
        let differences: Vec<usize> =
            (0..got.len()).filter(|&at| !is_close(got[at], wanted[at])).collect();
        self.compared.update(|count| count + 1);
        if differences.is_empty() {
            return Ok(());
        }
        self.excused.update(|count| count + 1);
        let nearby = [plain(1.0 - NEAR_TIE), plain(1.0 + NEAR_TIE)];
        for at in differences {
            let is_at_cut = got[at] == GONE || wanted[at] == GONE;
            prop_assert!(
                is_at_cut && nearby.iter().any(|row| is_close(got[at], row[at])),
                "{name} makes {} of {} at place {at}, and its plain form {}",
                got[at],
                flat(before)[at],
                wanted[at]
            );
        }
        Ok(())
    }

    fn assert_excuses_are_rare(&self) {
        let (compared, excused) = (self.compared.get(), self.excused.get());
        assert!(excused <= 1 + compared / 40, "{excused} of {compared} results needed an excuse");
    }
}

#[test]
fn each_filter_agrees_with_its_plain_form() {
    let judge = Judge::default();
    for name in ANYWHERE.into_iter().chain(AT_START) {
        check(
            150,
            (shapes(), dtypes(), any::<[u64; 2]>()),
            |(shape, dtype, [logits_seed, seed])| {
                // Each filter's cases come from one sequence of seeds, which the name's length sets apart.
                let logits = Inputs::new(logits_seed ^ name.len() as u64, shape, 1.0).logits(dtype);
                let got =
                    Inputs::new(seed, shape, 1.0).append(Chain::new(), name).apply(&logits)?;
                judge.compare(&got, &logits, (name, seed))
            },
        );
    }
    judge.assert_excuses_are_rare();
}

/// Each link is judged on the kernel's own result for the links before it, so that no rounding adds up.
#[test]
fn each_link_of_a_chain_agrees_with_its_plain_form() {
    let judge = Judge::default();
    let names = (
        subsequence(AT_START.to_vec(), 0..=2),
        any::<bool>(),
        vec(select(ANYWHERE.to_vec()), 2..6),
    )
        .prop_map(|(start, has_start, rest)| if has_start { [start, rest].concat() } else { rest });
    check(700, (shapes(), dtypes(), names, any::<u64>()), |(shape, dtype, names, first_seed)| {
        let logits = Inputs::new(first_seed, shape, 1.0).logits(dtype);
        let mut chain = Chain::new();
        let mut before = logits.clone();
        for (name, seed) in names.into_iter().zip(first_seed / 2..) {
            chain = Inputs::new(seed, shape, 1.0).append(chain, name);
            let got = logits.apply(&chain)?;
            judge.compare(&got, &before, (name, seed))?;
            before = got;
        }
        Ok(())
    });
    judge.assert_excuses_are_rare();
}

#[test]
fn each_filter_agrees_with_its_plain_form_on_real_logits() {
    let judge = Judge::default();
    let logits = real_logits("smollm2");
    let rows = logits.dim(0).unwrap();
    let tries = if is_emulated() { 1 } else { 4 };
    for (name, number) in ANYWHERE.into_iter().chain(AT_START).zip(0..) {
        for seed in number * tries..(number + 1) * tries {
            let row = logits.narrow(0, seed as usize % rows, 1).unwrap();
            let chain = Inputs::new(seed, row.dims2().unwrap(), 1.0).append(Chain::new(), name);
            judge.compare(&chain.apply(&row).unwrap(), &row, (name, seed)).unwrap();
        }
    }
    judge.assert_excuses_are_rare();
}
