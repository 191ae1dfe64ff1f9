//! Refusing a draft that does not fit its batch or its sequence's settings.

use sampling_params::{refuse, require};

use crate::rules::needs::Need;
use crate::speculation::{Acceptance, Draft};
use crate::{ParamsError, Sequence};

/// Checks a draft before any row is read. `pushed` is the length of the draft that the batch was given for `sequence`.
pub(crate) fn check_draft(
    draft: &Draft,
    sequence: &Sequence,
    pushed: usize,
) -> Result<(), ParamsError> {
    check_length("the draft's length", draft.tokens.len(), pushed)?;
    if let Some(rows) = &draft.rows {
        check_length("the draft's number of distributions", rows.len(), pushed)?;
    }
    check_needs(draft, sequence)
}

fn check_length(field: &str, length: usize, pushed: usize) -> Result<(), ParamsError> {
    require!(length == pushed, field, length, "{pushed}, the length that was pushed");
    Ok(())
}

/// Refuses a draft, or its rule of acceptance, if a setting of the sequence has a need that it cannot meet.
fn check_needs(draft: &Draft, sequence: &Sequence) -> Result<(), ParamsError> {
    const RULE: &str = "the draft's acceptance";
    if !draft.tokens.is_empty()
        && let Some(setting) = sequence.setting_with(Need::Rewinds)
    {
        refuse!(
            "the draft's length",
            draft.tokens.len(),
            "0 with {setting}, which can take tokens back"
        );
    }
    if draft.acceptance != Acceptance::Match
        && let Some(setting) = sequence.setting_with(Need::OwnDraw)
    {
        refuse!(RULE, format!("{:?}", draft.acceptance), "Match with {setting}");
    }
    if draft.acceptance == Acceptance::Block
        && let Some(setting) = sequence.setting_with(Need::Coins)
    {
        refuse!(RULE, "Block", "another with {setting}");
    }
    Ok(())
}
