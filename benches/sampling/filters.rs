//! Each filter on the CPU, beside its plain form, an `affine` of the row, and a sort on the host.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use rayon::ThreadPoolBuilder;

use crate::cold::{after_forward_pass, model_weights};
use crate::filter_list::{self, CHAT, Form, Listed};
use crate::table::{Table, number, times, verdict};
use crate::timing::{Contestant, race, race_on};
use crate::workloads;

/// How many times a row is timed with cold caches.
const COLD_ROUNDS: usize = 5;
/// The number of rows in the batch that is shared between threads.
const BATCH: usize = 16;
const AFFINE: &str = "candle's affine";

/// One filter's microseconds, each as a mean over the rows.
#[derive(Clone, Copy, Default)]
struct Times {
    warm: f64,
    warm_affine: f64,
    cold: f64,
    cold_affine: f64,
    plain: f64,
    /// The highest ratio of `warm` to `warm_affine` on any one row.
    worst_affines: f64,
}

/// Returns how many affines the filter of this name may cost with warm caches, if it has a target.
fn most_affines(name: &str) -> Option<f64> {
    match name.split([' ', ',']).next()? {
        "temperature" | "greedy" | "min_p" | "top_k" => Some(4.0),
        "top_p" | "top_a" | "top_h" | "top_n_sigma" | "eta_cutoff" | "epsilon_cutoff"
        | "typical_p" | "tail_free" | "survivor_tail_free" | "xtc" | "xtc_sparing"
        | "mirostat_v1" | "mirostat_v2" | "chat" => Some(8.0),
        _ => None,
    }
}

pub fn print_tables(logits: &Tensor) -> Result<()> {
    let rows = logits.to_vec2::<f32>()?;
    print_each_filter(&rows)?;
    print_sorts(&rows)?;
    print_threads(logits, &workloads::history(&rows[0]))
}

/// One read of the logits and one write, into a new tensor.
fn affine() -> Form {
    Box::new(|logits| Ok(logits.affine(1.25, 0.0)?))
}

fn contestant<'a>(form: &'a Form, logits: &'a Tensor) -> Contestant<'a> {
    Box::new(move || Ok(form(logits).map(black_box).map(drop)?))
}

fn as_batch(row: &[f32]) -> Result<Tensor> {
    Ok(Tensor::from_slice(row, (1, row.len()), &Device::Cpu)?)
}

fn print_each_filter(rows: &[Vec<f32>]) -> Result<()> {
    let affine = affine();
    let weights = model_weights();
    let mut lines: Vec<(&str, Times)> = Vec::new();
    for row in rows {
        let logits = as_batch(row)?;
        let listed = filter_list::all(&logits, &workloads::history(row))?;
        lines.resize(listed.len(), ("", Times::default()));
        for (Listed { name, fast, plain }, (line_name, mean)) in listed.iter().zip(&mut lines) {
            let [warm, warm_affine] =
                race([contestant(fast, &logits), contestant(&affine, &logits)])?;
            let cold = |form: &Form| {
                median(COLD_ROUNDS, || {
                    let logits = after_forward_pass(&weights, row)?.unsqueeze(0)?;
                    time_once(form, &logits)
                })
            };
            let share = (rows.len() as f64).recip();
            *line_name = name;
            mean.warm += share * warm;
            mean.warm_affine += share * warm_affine;
            mean.cold += share * cold(fast)?;
            mean.cold_affine += share * cold(&affine)?;
            mean.plain += share * median(3, || time_once(plain, &logits))?;
            mean.worst_affines = mean.worst_affines.max(warm / warm_affine);
        }
    }

    let title = format!("Each filter, on {} rows of {} tokens", rows.len(), rows[0].len());
    let headings = [
        "warm",
        "affines",
        "worst row",
        "cold",
        "affines",
        "plain",
        "speed-up",
        "at most",
        "target",
    ];
    let table = Table::start(&title, "filter", &headings);
    for (name, it) in lines {
        let affines = it.warm / it.warm_affine;
        let target = most_affines(name);
        table.line(
            name,
            &[
                number(it.warm, 1),
                number(affines, 1),
                number(it.worst_affines, 1),
                number(it.cold, 1),
                number(it.cold / it.cold_affine, 1),
                number(it.plain, 0),
                format!("{:.0}×", it.plain / it.warm),
                number(target.unwrap_or(f64::NAN), 0),
                target.map(|most| verdict(affines <= most)).unwrap_or_default(),
            ],
        );
    }
    Ok(())
}

fn time_once(form: &Form, logits: &Tensor) -> Result<f64> {
    let started = Instant::now();
    black_box(form(logits)?);
    Ok(1e6 * started.elapsed().as_secs_f64())
}

fn median(rounds: usize, mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times: Vec<f64> = (0..rounds).map(|_| time()).collect::<Result<_>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[rounds / 2])
}

/// Top-k and top-p, beside what a runner without them does.
fn print_sorts(rows: &[Vec<f32>]) -> Result<()> {
    let headings = ["ours", "sort", "selection", "speed-up"];
    let table = Table::start("Beside a sort on the host, with warm caches", "filter", &headings);
    for (name, is_top_k) in [("top_k 40", true), ("top_p 0.95", false)] {
        let mut means = [0.0; 3];
        for row in rows {
            let logits = as_batch(row)?;
            let listed = find(filter_list::all(&logits, &workloads::history(row))?, name)?;
            let on_host = |sorts_all: bool| -> Contestant<'_> {
                Box::new(move || cut_on_host(row, is_top_k, sorts_all).map(black_box).map(drop))
            };
            let selection = is_top_k.then(|| on_host(false));
            let times =
                race([Some(contestant(&listed.fast, &logits)), Some(on_host(true)), selection])?;
            for (mean, time) in means.iter_mut().zip(times) {
                *mean += time / rows.len() as f64;
            }
        }
        let [ours, sort, selection] = means;
        table.line(
            name,
            &[
                number(ours, 1),
                number(sort, 0),
                number(selection, 0),
                times(sort.min(selection) / ours),
            ],
        );
    }
    Ok(())
}

fn find(listed: Vec<Listed>, name: &str) -> Result<Listed> {
    listed
        .into_iter()
        .find(|filter| filter.name == name)
        .with_context(|| format!("{name} is not listed"))
}

/// Applies top-k 40 or top-p 0.95 with the standard library. Top-k needs no whole sort, so without `sorts_all` it
/// only selects the 40th value. Only the values are ordered, and ties at the cut are all kept, which spares work.
fn cut_on_host(row: &[f32], is_top_k: bool, sorts_all: bool) -> Result<Tensor> {
    let mut ordered = row.to_vec();
    if sorts_all {
        ordered.sort_unstable_by(|a, b| b.total_cmp(a));
    } else {
        ordered.select_nth_unstable_by(39, |a, b| b.total_cmp(a));
    }
    let last = if is_top_k {
        39
    } else {
        let weights: Vec<f32> = ordered.iter().map(|logit| (logit - ordered[0]).exp()).collect();
        let mut missing = 0.95 * weights.iter().sum::<f32>();
        let crossing = weights.iter().position(|weight| {
            missing -= weight;
            missing <= 0.0
        });
        crossing.unwrap_or(row.len() - 1)
    };
    let floor = ordered[last];
    let kept = row.iter().map(|&logit| if logit >= floor { logit } else { f32::NEG_INFINITY });
    Ok(Tensor::from_iter(kept, &Device::Cpu)?)
}

/// A batch on a pool of one thread, and on a pool of all the machine's.
fn print_threads(logits: &Tensor, history: &[u32]) -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    let [one, all] = [1, threads].map(|count| ThreadPoolBuilder::new().num_threads(count).build());
    let (one, all) = (one?, all?);
    let batch = workloads::batch_of(BATCH, logits)?;
    let title = format!("A batch of {BATCH} rows, in microseconds per row");
    let table =
        Table::start(&title, "filter", &["1 thread", &format!("{threads} threads"), "speed-up"]);
    for name in [AFFINE, "temperature 0.8", "top_p 0.95", CHAT] {
        let form = if name == AFFINE {
            affine()
        } else {
            find(filter_list::all(&batch, history)?, name)?.fast
        };
        let [alone, shared] =
            race_on([&one, &all].map(|pool| (Some(pool), contestant(&form, &batch))))?;
        let per_row = |time: f64| number(time / BATCH as f64, 1);
        table.line(name, &[per_row(alone), per_row(shared), times(alone / shared)]);
    }
    Ok(())
}
