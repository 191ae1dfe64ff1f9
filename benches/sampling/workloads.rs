//! The settings that are timed, and the nearest that `LogitsProcessor` comes to each.

use std::hint::black_box;

use anyhow::Result;
use candle_core::Tensor;
use candle_transformers::generation::{LogitsProcessor, Sampling};
use candle_transformers::utils::apply_repeat_penalty;
use sampling_engine::{Generator, ParamsBuilder, SamplingParams};

use crate::timing::Contestant;

pub struct Workload {
    pub name: &'static str,
    pub params: SamplingParams,
    /// How many times faster than `LogitsProcessor` the fused path must be.
    pub target_speed_up: Option<f64>,
}

pub fn all() -> Result<Vec<Workload>> {
    let warm = || SamplingParams::builder().temperature(0.8);
    let penalized = || warm().repetition_penalty(1.1).frequency_penalty(0.1).presence_penalty(0.1);
    let workloads: [(&str, ParamsBuilder, Option<f64>); 6] = [
        ("greedy", SamplingParams::builder().temperature(0.0), Some(3.0)),
        ("T 0.8", warm(), Some(20.0)),
        ("T 0.8, top-k 40, top-p 0.95", warm().top_k(40).top_p(0.95), Some(20.0)),
        ("T 0.8, top-p 0.95", warm().top_p(0.95), Some(20.0)),
        ("T 0.8, min-p 0.05", warm().min_p(0.05), None),
        ("chat", penalized().top_k(40).top_p(0.95).min_p(0.05), None),
    ];
    workloads
        .into_iter()
        .map(|(name, params, target_speed_up)| {
            Ok(Workload { name, params: params.seed(1).build()?, target_speed_up })
        })
        .collect()
}

/// 512 tokens: the row's first 64 ranks, which cost most to penalise, and the rest at random.
pub fn history(row: &[f32]) -> Vec<u32> {
    let noise = Generator::new(1, 0, 0, Generator::FIRST_FREE_PURPOSE);
    let favourites = runner::report::first_ranks(row, 64).into_iter().map(|(id, _)| id);
    favourites.chain((0..).map(|index| noise.word(index) % row.len() as u32)).take(512).collect()
}

impl Workload {
    /// candle is spared what it cannot do: frequency and presence penalties, and min-p after top-k.
    /// Min-p alone goes through its hook on the probabilities.
    pub fn candle<'a>(&'a self, row: &'a Tensor, history: &'a [u32]) -> Contestant<'a> {
        let params = &self.params;
        let temperature = f64::from(params.temperature.unwrap_or(1.0));
        let sampling = match (params.top_k, params.top_p.map(f64::from)) {
            _ if params.is_greedy() => Sampling::ArgMax,
            (Some(k), Some(p)) => Sampling::TopKThenTopP { k, p, temperature },
            (Some(k), None) => Sampling::TopK { k, temperature },
            (None, Some(p)) => Sampling::TopP { p, temperature },
            (None, None) => Sampling::All { temperature },
        };
        let mut processor = LogitsProcessor::from_sampling(1, sampling);
        Box::new(move || {
            let row = match params.repetition_penalty {
                Some(penalty) => apply_repeat_penalty(row, penalty, history)?,
                None => row.clone(),
            };
            let min_p = params.min_p.filter(|_| params.top_k.is_none());
            black_box(processor.sample_f(&row, |probabilities| {
                min_p.into_iter().for_each(|ratio| cut(probabilities, ratio))
            })?);
            Ok(())
        })
    }
}

fn cut(probabilities: &mut [f32], ratio: f32) {
    let floor = ratio * crate::read::maximum(probabilities);
    for probability in probabilities {
        *probability = if *probability < floor { 0.0 } else { *probability };
    }
}
