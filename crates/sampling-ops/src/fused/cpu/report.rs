//! Logprobs, ranks and the first ranks, with no log-softmax of the row.

use super::row::Row;
use crate::batch::Drawn;
use crate::packed::{LISTING_HEADER, Normalizer};
use crate::report::{Listing, View, Wants};

/// Answers what is wanted of the model's own logits.
pub(super) fn raw(row: &mut Row<'_>, wants: Wants<'_>, drawn: &mut Drawn, record: &mut [f32]) {
    if let Some(listing) = wants.listing
        && let View::Raw { temperature, top_p } = listing.view
    {
        row.restart();
        if listing.is_normalized && row.resolve_infinities() > f32::NEG_INFINITY {
            if temperature != 1.0 {
                row.divide(temperature);
            }
            if top_p < 1.0 {
                row.keep_mass(top_p, 1);
            }
        }
        let value = write_listing(row, drawn.token, listing, record);
        if listing.is_normalized && listing.view == View::RAW {
            drawn.raw_logprob = value;
            return;
        }
    }
    if wants.raw_logprob {
        row.restart();
        row.resolve_infinities();
        drawn.raw_logprob = row.normalizer().apply(row.logit(drawn.token));
    }
}

/// Fills the listing's part of a packed record, and returns the token's value.
pub(super) fn write_listing(
    row: &mut Row<'_>,
    token: u32,
    listing: Listing<'_>,
    record: &mut [f32],
) -> f32 {
    let normalizer = if listing.is_normalized { row.normalizer() } else { Normalizer::default() };
    let logit = row.logit(token);
    let (header, rest) = record.split_at_mut(LISTING_HEADER);
    header.copy_from_slice(&[
        logit,
        row.rank_of(logit) as f32,
        normalizer.max,
        normalizer.log_mass,
    ]);

    let (named, top) = rest.split_at_mut(listing.named.len());
    named.iter_mut().zip(listing.named).for_each(|(logit, &id)| *logit = row.logit(id));
    if listing.top > 0 {
        let (ids, logits) = top.split_at_mut(listing.top);
        for ((id, logit), listed) in ids.iter_mut().zip(logits).zip(row.leaders(listing.top)) {
            (*id, *logit) = (listed.0 as f32, listed.1);
        }
    }
    normalizer.apply(logit)
}
