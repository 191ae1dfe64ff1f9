//! The distribution that one drafted token was drawn from.
//!
//! Verification reads it as a row of probabilities. On the CPU, any other form is turned into that only when it is
//! needed, which it never is for the positions after a rejection.

use std::sync::OnceLock;

use candle_core::{DType, Tensor};
use sampling_ops::backend::KeptRow;
use sampling_params::range::MAX_VOCAB_SIZE;

use crate::{RowError, filters};

/// The widest that a row of a draft's distributions may be, with its padding.
const MOST_COLUMNS: usize = 2 * MAX_VOCAB_SIZE;

/// One drafted token's distribution.
#[derive(Clone, Debug)]
pub(crate) struct DraftRow {
    form: Form,
    /// The row of probabilities, once it has been asked for.
    probabilities: OnceLock<Result<Tensor, RowError>>,
}

/// The form in which a distribution was given.
#[derive(Clone, Debug)]
pub(crate) enum Form {
    Probabilities(Tensor),
    Logits(Tensor),
    /// The row as the CPU kernel had it at the draw.
    Kept(KeptRow),
}

impl From<Form> for DraftRow {
    fn from(form: Form) -> Self {
        // On a GPU the softmax is queued at once, so that verifying the draft has only its own launches.
        let is_on_gpu = matches!(&form, Form::Logits(row) if !row.device().is_cpu());
        let probabilities =
            if is_on_gpu { form.to_probabilities().into() } else { OnceLock::new() };
        Self { form, probabilities }
    }
}

impl DraftRow {
    /// Returns the distribution as a row of probabilities. It fails unless the row has one dimension, with a value for
    /// each of `vocab_size` tokens.
    pub(crate) fn probabilities(&self, vocab_size: usize) -> Result<&Tensor, RowError> {
        let row = self.probabilities.get_or_init(|| self.form.to_probabilities());
        let row = row.as_ref().map_err(RowError::clone)?;
        if let [columns] = *row.dims()
            && (vocab_size..=MOST_COLUMNS).contains(&columns)
        {
            return Ok(row);
        }
        let expected = format!("[at least {vocab_size}, and at most {MOST_COLUMNS}]");
        Err(RowError::bad_draft_row(format!("of shape {:?}", row.dims()), expected))
    }
}

impl Form {
    fn to_probabilities(&self) -> Result<Tensor, RowError> {
        let softmax = match self {
            Self::Probabilities(row) => return Ok(row.clone()),
            Self::Logits(row) if !matches!(row.dtype(), DType::F32 | DType::BF16 | DType::F16) => {
                let found = format!("in {}", row.dtype().as_str());
                return Err(RowError::bad_draft_row(found, "logits in f32, bf16 or f16"));
            }
            Self::Logits(row) if row.device().is_cpu() => filters::probabilities(row),
            // A GPU's first filter compiles a kernel and waits for it, which a submitting call must not do.
            Self::Logits(row) => filters::plain::probabilities(row),
            Self::Kept(row) => row.probabilities(),
        };
        softmax.map_err(|error| {
            RowError::bad_draft_row(format!("unreadable ({error})"), "a row of logits")
        })
    }
}
