//! Timing several things so that their ratios can be trusted.

use std::time::{Duration, Instant};

use anyhow::Result;

const ROUNDS: usize = 15;
const ROUND_TIME: Duration = Duration::from_millis(4);

pub type Contestant<'a> = Box<dyn FnMut() -> Result<()> + 'a>;

/// Each contestant's median microseconds per call. They take turns, so that a slow spell of the
/// machine falls on all of them.
pub fn race<const N: usize>(mut contestants: [Contestant<'_>; N]) -> Result<[f64; N]> {
    let mut times: [Vec<f64>; N] = std::array::from_fn(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (contestant, times) in contestants.iter_mut().zip(&mut times) {
            times.push(time_round(contestant)?);
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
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
