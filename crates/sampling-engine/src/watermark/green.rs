//! Green lists, from Kirchenbauer et al., "A Watermark for Large Language Models" (2023), with the shuffle that torch
//! makes on a CPU.

use std::cell::RefCell;

use rand_mt::Mt;
use sampling_params::GreenList;

use super::Detection;
use crate::masks::history::History;

/// Lends a test for the tokens that are green after `previous`.
fn with_list<T>(
    config: &GreenList,
    previous: u32,
    width: usize,
    read: impl FnOnce(&dyn Fn(u32) -> bool) -> T,
) -> T {
    thread_local!(static SCRATCH: RefCell<(Vec<u32>, Vec<u64>)> = RefCell::default());
    let seed = u128::from(config.hashing_key) * u128::from(previous) % u128::from(u64::MAX);
    let (mut noise, size) =
        (Mt::new(seed as u32), (width as f64 * config.greenlist_ratio) as usize);
    SCRATCH.with_borrow_mut(|(ids, bits)| {
        ids.clear();
        ids.extend(0..width as u32);
        bits.clear();
        bits.resize(width.div_ceil(64), 0);
        for place in 0..size {
            // This place is never read again, so half of the swap is enough.
            let (other, own) =
                (place + (noise.next_u32() % (width - place) as u32) as usize, ids[place]);
            let green = std::mem::replace(&mut ids[other], own);
            bits[green as usize / 64] |= 1 << (green % 64);
        }
        read(&|id| bits[id as usize / 64] >> (id % 64) & 1 == 1)
    })
}

pub(super) fn favour(
    config: &GreenList,
    history: &History,
    width: usize,
    ids: &[u32],
    logits: &mut [f32],
) {
    if history.len() >= config.context_width {
        with_list(config, history.at(history.len() - 1), width, |is_green| {
            let green = logits.iter_mut().zip(ids).filter(|&(_, &id)| is_green(id));
            green.for_each(|(logit, _)| *logit = (*logit + config.bias).clamp(f32::MIN, f32::MAX));
        });
    }
}

pub(super) fn detect(config: &GreenList, tokens: &[u32], width: usize) -> Detection {
    // One shuffle serves all the places after the same token.
    let (mut places, mut evidence) =
        (Vec::from_iter(config.context_width..tokens.len()), vec![None; tokens.len()]);
    places.sort_unstable_by_key(|&place| tokens[place - 1]);
    for places in places.chunk_by(|&a, &b| tokens[a - 1] == tokens[b - 1]) {
        with_list(config, tokens[places[0] - 1], width, |is_green| {
            places
                .iter()
                .for_each(|&place| evidence[place] = Some(f64::from(is_green(tokens[place]))));
        });
    }
    let (found, ratio) = (Detection::of(evidence), config.greenlist_ratio);
    let (hits, count) = (found.score, found.scored as f64);
    let score = if count == 0.0 {
        0.0
    } else {
        (hits - ratio * count) / (count * ratio * (1.0 - ratio)).sqrt()
    };
    let p_value = if count == 0.0 { 1.0 } else { libm::erfc(score / 2f64.sqrt()) / 2.0 };
    Detection {
        hits: Some(hits as usize),
        score,
        p_value: Some(p_value),
        watermarked: Some(score > 3.0),
        ..found
    }
}
