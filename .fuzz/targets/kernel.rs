//! The CPU kernel agrees with the reference, on rows and settings that the fuzzer builds.

#![no_main]

use candle_core::{DType, Device, Tensor};
use fearless_simd::Level;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use sampling_engine::{Generator, Sampler, SamplingParams, SamplingPath, Stage};
use sampling_ops::backend::set_thread_simd_level;
use sampling_reference::strategies::{EXTENSION_COUNT, Extender};
use sampling_reference::{Bitmask, Judge, Request, every_simd_level};
use serde_json::{Map, Value, json};

const WIDEST: u32 = 6000;

/// Each setting, with the ends of its range and the number of steps between them.
const NUMBERS: [(&str, f32, f32, u16); 28] = [
    ("temperature", 0.0, 8.0, 800),
    ("top_k", 0.0, 2000.0, 2000),
    ("top_p", 0.0, 1.0, 1000),
    ("min_p", 0.0, 1.0, 50_000),
    ("min_keep", 1.0, 600.0, 599),
    ("repetition_penalty", 0.25, 4.0, 375),
    ("frequency_penalty", -2.0, 2.0, 400),
    ("presence_penalty", -2.0, 2.0, 400),
    ("penalty_last_n", 0.0, 40.0, 40),
    ("dry_multiplier", 0.0, 3.0, 30),
    ("dry_allowed_length", 1.0, 3.0, 2),
    ("no_repeat_ngram_size", 0.0, 4.0, 4),
    ("dynatemp_min", 0.0, 1.0, 100),
    ("dynatemp_max", 1.0, 4.0, 300),
    ("top_n_sigma", 0.0, 5.0, 500),
    ("top_h", 0.0, 1.0, 1000),
    ("top_a", 0.0, 2.0, 50_000),
    ("tfs", 0.0, 1.0, 1000),
    ("eta_cutoff", 0.0, 0.05, 50_000),
    ("epsilon_cutoff", 0.0, 0.05, 50_000),
    ("typical_p", 0.0, 1.0, 1000),
    ("smoothing_factor", 0.0, 2.0, 200),
    ("smoothing_curve", 1.0, 10.0, 90),
    ("xtc_probability", 0.0, 1.0, 2),
    ("xtc_threshold", 0.0, 0.6, 6000),
    ("mirostat", 0.0, 2.0, 2),
    ("mirostat_tau", 0.0, 8.0, 80),
    ("adaptive_target", 0.0, 1.0, 100),
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((level, logits, request)) = case(&mut Unstructured::new(bytes)) else { return };
    if Sampler::new(logits.elem_count()).sequence(&request.params, &request.prompt).is_ok() {
        set_thread_simd_level(level);
        if let Err(difference) = Judge::default().compare(SamplingPath::Host, &logits, &request) {
            panic!("{difference}\n{level:?}, {logits:?}\n{request:?}");
        }
    }
});

fn case(input: &mut Unstructured<'_>) -> Result<(Level, Tensor, Request)> {
    let level = *input.choose(&every_simd_level())?;
    let dtype = *input.choose(&[DType::F32, DType::BF16, DType::F16])?;
    let (width, seed) = (input.int_in_range(1..=WIDEST)?, input.arbitrary::<u8>()?.into());
    let mut params = settings(input)?;
    params.seed = Some(u64::into(seed));

    // A few tokens have logits of their own, and the history and the edits name those.
    let mut logits = background(input, width, seed)?;
    let mut named = vec![0];
    for _ in 0..input.int_in_range(0..=40)? {
        let id = input.int_in_range(0..=width - 1)?;
        logits[id as usize] = logit(input)?;
        named.push(id);
    }
    let mut tokens = |most: usize| -> Result<Vec<u32>> {
        (0..input.int_in_range(0..=most)?).map(|_| input.choose(&named).copied()).collect()
    };
    let (prompt, output, biased) = (tokens(20)?, tokens(20)?, tokens(4)?);
    params.allowed_token_ids = Some(tokens(30)?).filter(|ids| ids.len() > 25);
    let bias = biased.into_iter().map(|id| Ok((id, logit(input)?))).collect::<Result<Vec<_>>>()?;
    let bias = bias.into_iter().filter(|&(_, bias)| bias < f32::INFINITY).collect();
    let words: Option<[u32; 11]> = input.arbitrary()?;
    let cover = |words: [u32; 11]| words.into_iter().cycle().take(width.div_ceil(32) as usize);
    let bitmask = words.map(|words| Bitmask(cover(words).collect()));

    let logits = Tensor::new(logits, &Device::Cpu).unwrap().to_dtype(dtype).unwrap();
    let request = Request { params, prompt, output, seed, bitmask, bias, ..Request::default() };

    // Guidance, the watermarks and the other extensions each come from a seed.
    let mut seeds = [None; EXTENSION_COUNT];
    for _ in 0..input.int_in_range(0..=3)? {
        seeds[input.choose_index(EXTENSION_COUNT)?] = Some(input.arbitrary::<u16>()?.into());
    }
    let request = Extender::new(&logits).extend(request, &seeds);
    Ok((level, logits, request))
}

fn settings(input: &mut Unstructured<'_>) -> Result<SamplingParams> {
    let mut settings: Map<String, Value> = Map::new();
    for _ in 0..input.int_in_range(0..=8)? {
        let &(name, low, high, steps) = input.choose(&NUMBERS)?;
        let step = f64::from(input.int_in_range(0..=steps)?);
        let value = f64::from(low) + f64::from(high - low) * step / f64::from(steps);
        settings.insert(name.to_owned(), json!(value));
    }
    let mut params: SamplingParams = serde_json::from_value(settings.into()).unwrap_or_default();
    let mut order = Stage::DEFAULT_ORDER.to_vec();
    for _ in 0..input.int_in_range(0..=4)? {
        let places = [input.choose_index(order.len())?, input.choose_index(order.len())?];
        order.swap(places[0], places[1]);
    }
    params.order = Some(order);
    Ok(params)
}

/// Runs of logits, each with its own height, slope and roughness.
fn background(input: &mut Unstructured<'_>, width: u32, seed: u64) -> Result<Vec<f32>> {
    let noise = Generator::new(seed, 0, 0, Generator::FIRST_FREE_PURPOSE);
    let mut logits = vec![0.0; width as usize];
    for run in 0..input.int_in_range(0..=4)? {
        let start = if run == 0 { 0 } else { input.int_in_range(0..=width - 1)? };
        let height = logit(input)?;
        let slope = f32::from(input.arbitrary::<i8>()?) / 4096.0;
        let roughness = f32::from(input.arbitrary::<u8>()?) / 32.0;
        for id in start..width {
            let rise = slope * (id - start) as f32 + roughness * noise.exponential(id) as f32;
            logits[id as usize] = height + rise;
        }
    }
    Ok(logits)
}

fn logit(input: &mut Unstructured<'_>) -> Result<f32> {
    Ok(match input.arbitrary::<i16>()? {
        i16::MAX => f32::NAN,
        0x7ff0.. => f32::INFINITY,
        ..-0x7c00 => f32::NEG_INFINITY,
        -1 => -0.0,
        steps if steps % 64 == 1 => f32::from(steps) / 16.0,
        steps => f32::from(steps) / 512.0,
    })
}
