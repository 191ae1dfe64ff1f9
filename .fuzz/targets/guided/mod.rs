//! The sampler and the checks that the targets for the texts of grammars share.

use std::sync::LazyLock;

use sampling_engine::{ParamsBuilder, Sampler, Sequence};

use crate::speller::{self, STOP, Speller, unless_refused};

pub static SPELLER: LazyLock<Speller> = LazyLock::new(|| {
    let words = ["ab", "abc", "12", "1.", "\":", "\"}", "<a>", "</a>", "><", "é"];
    Speller::new(&["<think>", "</think>"], &words.map(str::as_bytes))
});

static SAMPLER: LazyLock<Sampler> = LazyLock::new(|| {
    let builder = Sampler::builder(SPELLER.pieces.len()).vocabulary(SPELLER.clone());
    builder.untrusted_limits().grammar_cache(1).build()
});

/// Returns a sequence whose grammar has compiled, unless the settings are refused.
///
/// A walk is first taken under its masks. The grammar has to take each token of that walk again,
/// both from the start and after a truncation.
pub fn compiled(settings: ParamsBuilder, input: &[u8]) -> Option<Sequence> {
    let seed = u64::from(crc32fast::hash(input));
    let params = unless_refused(settings.seed(seed).stop_token_ids([STOP]).build())?;
    let start = unless_refused(SAMPLER.sequence(&params, &[STOP]))?;
    unless_refused(start.wait_for_grammar())?;

    let mut walked = start.clone();
    speller::walk(&SAMPLER, &mut walked, 16);
    let output = walked.output().to_vec();
    walked.truncate(output.len() / 2);
    for mut sequence in [start.clone(), walked] {
        for &token in &output[sequence.output().len()..] {
            assert!(takes(&mut sequence, token)?, "{params:?} refuses {token} of {output:?}");
        }
    }
    Some(start)
}

/// Pushes `token`, and returns whether it was taken. The result is `None` if the grammar is past a budget.
pub fn takes(sequence: &mut Sequence, token: u32) -> Option<bool> {
    let pushed = sequence.push(token);
    let is_past_budget = pushed.as_ref().is_err_and(|error| error.to_string().contains("limit"));
    let is_taken = unless_refused(pushed).is_some();
    (!is_past_budget).then_some(is_taken)
}
