//! Timing several things so that their ratios can be trusted.

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{Device, Tensor};
use rayon::ThreadPool;

const ROUNDS: usize = 15;
const ROUND_TIME: Duration = Duration::from_millis(4);

pub type Contestant<'a> = Box<dyn FnMut() -> Result<()> + Send + 'a>;

/// Each contestant's median microseconds per call, or NaN if it is absent. They take turns, so
/// that a slow spell of the machine falls on all of them.
pub fn race<'a, const N: usize>(
    contestants: [impl Into<Option<Contestant<'a>>>; N],
) -> Result<[f64; N]> {
    race_on(contestants.map(|contestant| (None, contestant)))
}

/// As [`race`], with each contestant's rounds run inside its rayon pool, if it has one.
pub fn race_on<'a, const N: usize>(
    contestants: [(Option<&ThreadPool>, impl Into<Option<Contestant<'a>>>); N],
) -> Result<[f64; N]> {
    let mut contestants = contestants.map(|(pool, contestant)| (pool, contestant.into()));
    let mut times: [Vec<f64>; N] = std::array::from_fn(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (contestant, times) in contestants.iter_mut().zip(&mut times) {
            times.push(match contestant {
                (_, None) => f64::NAN,
                (None, Some(contestant)) => time_round(contestant)?,
                (Some(pool), Some(contestant)) => pool.install(|| time_round(contestant))?,
            });
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}

/// The mean of `time` over the rows of `logits`, each in an allocation of its own.
pub fn mean_over_rows<const N: usize>(
    logits: &Tensor,
    time: impl Fn(&Tensor) -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    let rows = logits.to_vec2::<f32>()?;
    let mut means = [0.0; N];
    for row in &rows {
        let times = time(&Tensor::new(row.as_slice(), &Device::Cpu)?)?;
        means.iter_mut().zip(times).for_each(|(mean, time)| *mean += time / rows.len() as f64);
    }
    Ok(means)
}

fn time_round(contestant: &mut Contestant<'_>) -> Result<f64> {
    // Brings the contestant's data back into the cache.
    contestant()?;
    let started = Instant::now();
    let mut calls = 0;
    while calls == 0 || started.elapsed() < ROUND_TIME {
        contestant()?;
        calls += 1;
    }
    Ok(1e6 * started.elapsed().as_secs_f64() / f64::from(calls))
}
