//! The CUDA launcher, through what only the stand-in driver can count or break.

mod cards;
#[path = "../../benches/sampling/filter_list.rs"]
mod filter_list;
mod filters;
mod first_use;
mod foreign;
mod stand_in;
mod steps;
mod strictness;

use candle_core::{Device, Tensor};
use sampling_engine::{Error, Sampler, SamplingParams, Sequence};

/// Logits whose likeliest token is 1, and a greedy sequence.
fn one_row(device: &Device) -> (Tensor, [Sequence; 1]) {
    let greedy = SamplingParams::builder().temperature(0.0).build().unwrap();
    let logits = Tensor::new(&[0f32, 2.0, 1.0], device).unwrap();
    (logits, [Sampler::new(3).sequence(&greedy, &[]).unwrap()])
}

fn draw(sampler: &Sampler, device: &Device) -> Result<u32, Error> {
    let (logits, sequences) = one_row(device);
    Ok(sampler.sample(&logits, &sequences)?.remove(0).unwrap().token)
}
