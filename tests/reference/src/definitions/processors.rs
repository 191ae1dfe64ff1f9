//! The steps around `penalties` that are not stages: the source's penalty, the length decay and
//! Whisper's rules for timestamps.

use super::stages::or;
use super::{ROUNDING, Row, Token};
use crate::Request;

impl Row {
    /// Applies `encoder_repetition_penalty`.
    pub fn favour_source(&mut self, request: &Request) {
        let factor = or(request.params.encoder_repetition_penalty, 1.0);
        if factor == 1.0 {
            return;
        }
        for token in self.tokens.iter_mut().filter(|token| request.source().contains(&token.id)) {
            token.z = if token.z > 0.0 { token.z * factor } else { token.z / factor };
            token.error = token.error * factor.max(factor.recip()) + ROUNDING * token.z.abs();
            token.origin.is_in_source = true;
        }
        self.rank();
    }

    /// Applies `exponential_decay_length_penalty`.
    pub fn raise_stop_tokens(&mut self, request: &Request) {
        let Some((start, factor)) = request.params.exponential_decay_length_penalty else { return };
        if request.output.len() <= start {
            return;
        }
        let growth = f64::from(factor).powi((request.output.len() - start) as i32);
        for token in self.tokens.iter_mut().filter(|token| request.is_stop_token(token.id)) {
            let size = token.z.abs();
            token.z += size * (growth - 1.0);
            token.error = (token.error + ROUNDING * size) * (2.0 + growth);
            token.origin.is_raised_stop = true;
        }
        self.rank();
    }

    /// Applies `return_timestamps`, which can leave no token.
    pub fn place_timestamps(&mut self, request: &Request) {
        let params = &request.params;
        if params.return_timestamps != Some(true) {
            return;
        }
        let no_timestamps = params.no_timestamps_token_id.unwrap();
        let stop_token = params.stop_token_ids.as_ref().unwrap()[0];
        let is_timestamp = |id: u32| id > no_timestamps;

        let mut newest_first = request.output.iter().rev().map(|&id| is_timestamp(id));
        let ends_with_timestamp = newest_first.next() == Some(true);
        let is_closing = ends_with_timestamp && newest_first.next() == Some(false);
        let latest = request.output.iter().copied().rfind(|&id| is_timestamp(id));
        let latest_first = params.max_initial_timestamp_index.unwrap_or(usize::MAX);
        let is_banned = |id: u32| {
            let breaks_pair =
                if is_closing { id < stop_token } else { ends_with_timestamp && is_timestamp(id) };
            let goes_back = is_timestamp(id)
                && latest.is_some_and(|latest| id < latest || (id == latest && !is_closing));
            let can_open = is_timestamp(id) && (id - no_timestamps - 1) as usize <= latest_first;
            id == no_timestamps
                || breaks_pair
                || goes_back
                || (request.output.is_empty() && !can_open)
        };
        self.tokens.retain(|token| !is_banned(token.id));

        let (timestamps, others): (Vec<Token>, Vec<Token>) =
            self.tokens.iter().partition(|token| is_timestamp(token.id));
        let (Some(best_timestamp), Some(best_other)) = (timestamps.first(), others.first()) else {
            return;
        };
        let best_timestamp = *best_timestamp;
        let timestamps = Row { tokens: timestamps, ..*self };
        let lead = (best_timestamp.z - best_other.z) - timestamps.log_probabilities()[0];
        let sizes = best_timestamp.z.abs() + best_other.z.abs();
        let error = best_timestamp.error + best_other.error + timestamps.slack() + ROUNDING * sizes;
        self.near_tie |= lead.abs() <= error;
        if lead > 0.0 {
            self.tokens = timestamps.tokens;
        }
    }
}
