//! Masks and bias, decided token by token.

use super::{ROUNDING, Token};
use crate::Request;

fn has(ids: &Option<Vec<u32>>, id: u32) -> bool {
    ids.as_ref().is_some_and(|ids| ids.contains(&id))
}

pub fn apply(logits: &[f32], request: &Request) -> Vec<Token> {
    let (params, history, produced) = (&request.params, request.history(), request.output.len());
    let is_stop = |id| has(&params.stop_token_ids, id);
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
        let token = Token { id, z: 0.0, error: 0.0, origin: Default::default() };
        return if is_forbidden(id) { vec![] } else { vec![token] };
    }

    let completes =
        |word: &[u32], id| word[word.len() - 1] == id && history.ends_with(&word[..word.len() - 1]);
    let is_too_short = produced < params.min_tokens.unwrap_or(0)
        && (request.bitmask.is_none()
            || (0..logits.len() as u32).any(|id| in_bitmask(id) && !is_stop(id)));
    let is_held_back = |id| {
        params.bad_words_ids.iter().flatten().any(|word| completes(word, id))
            || params
                .no_repeat_ngram_size
                .is_some_and(|n| n > 0 && history.windows(n).any(|gram| completes(gram, id)))
            || (is_too_short && is_stop(id))
    };

    let mut tokens = Vec::new();
    for (id, &raw) in (0..).zip(logits) {
        let fixed = params.logit_bias.as_ref().and_then(|bias| bias.get(&id));
        let added = request.bias.iter().filter(|pair| pair.0 == id).map(|pair| &pair.1);
        let bias: f64 = added.chain(fixed).map(|&bias| f64::from(bias)).sum();
        if !is_forbidden(id) && !is_held_back(id) && raw > f32::NEG_INFINITY && bias.is_finite() {
            let z = f64::from(raw) + bias;
            let error = if bias == 0.0 { 0.0 } else { ROUNDING * (z.abs() + bias.abs()) };
            tokens.push(Token { id, z, error, origin: (raw, bias, false, 0, 0) });
        }
    }
    if tokens.iter().any(|token| token.z == f64::INFINITY) {
        tokens.retain(|token| token.z == f64::INFINITY);
        tokens
            .iter_mut()
            .for_each(|token| (token.z, token.error, token.origin.1) = (0.0, 0.0, 0.0));
    }
    tokens
}
