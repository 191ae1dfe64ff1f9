//! Turning the [effects](Effect) of like jobs into filter calls.

use candle_core::Tensor;

use crate::Error;
use crate::device::upload;
use crate::plain::rows::below_max;
use crate::plain::{self, GreenTokens, PerRow, SynthIdBits, timestamps};
use crate::program::{Effect, Job, Phase};

/// Applies the jobs' effects of one phase. `second_rows` has each job's second row, if the jobs have those.
///
/// An effect that draws gives scores, of which the highest wins.
pub(super) fn run(
    logits: &Tensor,
    second_rows: Option<&Tensor>,
    jobs: &[Job<'_>],
    phase: Phase,
) -> Result<Tensor, Error> {
    let mut logits = logits.clone();
    for (index, effect) in jobs[0].effects.iter().enumerate() {
        if effect.phase() == phase {
            let effects: Vec<&Effect> = jobs.iter().map(|job| &job.effects[index]).collect();
            logits = apply(&logits, second_rows, &effects)?;
        }
    }
    Ok(logits)
}

/// Applies one effect to each row. The effects are all of one kind.
fn apply(
    logits: &Tensor,
    second_rows: Option<&Tensor>,
    effects: &[&Effect],
) -> Result<Tensor, Error> {
    /// A list of the value that the pattern picks from each row's effect.
    macro_rules! of_each_row {
        ($effect:pat => $value:expr) => {
            Vec::from_iter(effects.iter().filter_map(|effect| match effect {
                $effect => Some($value),
                _ => None,
            }))
        };
    }
    let device = logits.device();
    let (rows, vocab_size) = logits.dims2()?;
    match effects[0] {
        Effect::Guide { .. } => {
            let Some(unconditional) = second_rows else {
                unreachable!("the engine refuses guidance without a second row");
            };
            let scales = of_each_row!(Effect::Guide { scale } => *scale);
            plain::guidance(logits, unconditional, &PerRow::new(&scales, device)?)
        }
        Effect::KeepRanges(_) => {
            let ranges = of_each_row!(Effect::KeepRanges(ranges) => ranges.clone());
            Ok(timestamps::keep_ranges(logits, &timestamps::upload_ranges(&ranges, device)?)?)
        }
        Effect::PreferFrom(_) => {
            let first_ids = of_each_row!(Effect::PreferFrom(first) => *first as f32);
            Ok(timestamps::prefer_from(logits, &upload(first_ids, (rows, 1), device)?)?)
        }
        Effect::Favour { .. } => {
            let lists = of_each_row!(Effect::Favour { green, bias } => Some((*green, *bias)));
            plain::green_list(logits, &GreenTokens::of_lists(&lists, vocab_size, device)?)
        }
        Effect::Tournament { .. } => {
            let contexts = of_each_row!(
                Effect::Tournament { tournament, context_hash } => Some((&**tournament, *context_hash))
            );
            plain::synth_id(logits, &SynthIdBits::of_contexts(&contexts, vocab_size, device)?)
        }
        Effect::DrawKeyed(_) => {
            let noises = of_each_row!(Effect::DrawKeyed(noise) => noise);
            let gumbels = noises.iter().flat_map(|noise| noise.row(vocab_size)).collect();
            // Beside a large logit, f32 would round the noise away, so the noise is added to the depths.
            Ok((below_max(logits)? + upload::<f32>(gumbels, (rows, vocab_size), device)?)?)
        }
    }
}
