//! Masks and bias, decided token by token.

use std::collections::BTreeMap;

use super::{Origin, ROUNDING, Token};
use crate::Request;

fn has(ids: &Option<Vec<u32>>, id: u32) -> bool {
    ids.as_ref().is_some_and(|ids| ids.contains(&id))
}

/// The survivors of `row`, which has every token of the vocabulary and no NaN.
pub fn apply(row: &[Token], request: &Request) -> Vec<Token> {
    let params = &request.params;
    let history = request.history();
    let produced = request.output.len();
    let is_stop = |id| request.is_stop_token(id);
    let in_bitmask = |id: u32| {
        request.bitmask.as_ref().is_none_or(|words| words.0[id as usize / 32] & 1 << (id % 32) != 0)
    };
    let is_forbidden = |id| {
        !in_bitmask(id)
            || (params.allowed_token_ids.is_some() && !has(&params.allowed_token_ids, id))
            || has(&params.banned_token_ids, id)
            || (produced == usize::from(params.forced_first_token_id.is_some())
                && has(&params.begin_banned_token_ids, id))
            || (params.ban_eos == Some(true) && is_stop(id))
    };

    let last = params.forced_last_token_id.filter(|_| params.max_tokens == Some(produced + 1));
    if let Some(id) = last.or(params.forced_first_token_id.filter(|_| produced == 0)) {
        let token = Token { id, z: 0.0, error: 0.0, is_far_down: false, origin: Origin::default() };
        return if is_forbidden(id) { vec![] } else { vec![token] };
    }

    let completes =
        |word: &[u32], id| word[word.len() - 1] == id && history.ends_with(&word[..word.len() - 1]);
    let is_too_short = (produced < params.min_tokens.unwrap_or(0)
        || history.len() < params.min_total_tokens.unwrap_or(0))
        && (request.bitmask.is_none()
            || (0..row.len() as u32).any(|id| in_bitmask(id) && !is_stop(id)));
    let repeats = |tokens: &[u32], size: Option<usize>, id| {
        size.is_some_and(|n| n > 0 && tokens.windows(n).any(|gram| completes(gram, id)))
    };
    let is_held_back = |id| {
        params.bad_words_ids.iter().flatten().any(|word| completes(word, id))
            || repeats(&history, params.no_repeat_ngram_size, id)
            || repeats(request.source(), params.encoder_no_repeat_ngram_size, id)
            || (is_too_short && is_stop(id))
    };

    // Of identical lists, the map keeps the last.
    let sequence_bias: BTreeMap<&[u32], f32> =
        params.sequence_bias.iter().flatten().map(|(ids, bias)| (&ids[..], *bias)).collect();
    let mut biases = request.bias.clone();
    biases.extend(params.logit_bias.iter().flatten().map(|(&id, &bias)| (id, bias)));
    for (ids, bias) in sequence_bias {
        let id = ids[ids.len() - 1];
        if completes(ids, id) {
            biases.push((id, bias));
        }
    }

    let mut tokens = Vec::new();
    for mut token in row.iter().copied() {
        let id = token.id;
        let own = || biases.iter().filter(|pair| pair.0 == id).map(|pair| f64::from(pair.1));
        let bias: f64 = own().sum();
        if is_forbidden(id)
            || is_held_back(id)
            || token.z == f64::NEG_INFINITY
            || bias.is_infinite()
        {
            continue;
        }
        let sizes: f64 = own().map(f64::abs).sum();
        if sizes > 0.0 {
            token.z += bias;
            token.error += ROUNDING * (token.z.abs() + sizes);
            token.origin.bias = bias;
        }
        tokens.push(token);
    }
    settle_infinities(&mut tokens);
    tokens
}

/// If any logits are +∞, those become 0 and the rest are removed.
pub fn settle_infinities(tokens: &mut Vec<Token>) {
    if tokens.iter().any(|token| token.z == f64::INFINITY) {
        tokens.retain(|token| token.z == f64::INFINITY);
        for token in tokens {
            token.z = 0.0;
            token.error = 0.0;
            token.origin.bias = 0.0;
        }
    }
}
