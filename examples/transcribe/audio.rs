//! From a WAV file to Whisper's log-mel features.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_transformers::models::whisper::{HOP_LENGTH, N_FFT, N_FRAMES, N_SAMPLES, SAMPLE_RATE};
use hound::{SampleFormat, WavReader};

const BINS: usize = N_FFT / 2 + 1;

/// The mean of the channels, from −1 to 1.
pub fn read(path: &Path) -> Result<Vec<f32>> {
    let mut reader = WavReader::open(path)?;
    let spec = reader.spec();
    ensure!(
        spec.sample_rate as usize == SAMPLE_RATE,
        "its sample rate is {} Hz, but must be {SAMPLE_RATE}",
        spec.sample_rate
    );
    let full_scale = 2f32.powi(i32::from(spec.bits_per_sample) - 1);
    let samples: Vec<f32> = match spec.sample_format {
        SampleFormat::Float => reader.samples().collect::<Result<_, _>>()?,
        SampleFormat::Int => reader
            .samples::<i32>()
            .map(|value| Ok(value? as f32 / full_scale))
            .collect::<Result<_>>()?,
    };
    let frames = samples.chunks(spec.channels.into());
    Ok(frames.map(|frame| frame.iter().sum::<f32>() / f32::from(spec.channels)).collect())
}

/// `[1, bands, 3000]`, for 30 seconds at most. The model was trained on centred frames, which candle's are not.
pub fn log_mel(samples: &[f32], bands: usize) -> Result<Tensor> {
    let frames = table(N_FRAMES, N_FFT, |frame, offset| {
        let at = (frame * HOP_LENGTH + offset).abs_diff(N_FFT / 2);
        samples.get(at.min(2 * (N_SAMPLES - 1) - at)).map_or(0.0, |&sample| sample.into())
    })?;
    let angle = |steps: usize| TAU * steps as f64 / N_FFT as f64;
    let squared = |wave: fn(f64) -> f64| {
        frames
            .matmul(&table(N_FFT, BINS, |at, bin| {
                0.5 * (1.0 - angle(at).cos()) * wave(angle(at * bin))
            })?)?
            .sqr()
    };
    let power = (squared(f64::cos)? + squared(f64::sin)?)?;
    let mel =
        (power.matmul(&mel_filters(bands)?)?.maximum(1e-10)?.log()? * std::f64::consts::LOG10_E)?;
    let floor = mel.max_all()?.to_scalar::<f32>()? - 8.0;
    Ok(mel.maximum(floor)?.affine(0.25, 1.0)?.t()?.unsqueeze(0)?.contiguous()?)
}

/// Slaney's triangles of equal area, on a scale that is linear up to 1 kHz, which is 15 mels.
fn mel_filters(bands: usize) -> candle_core::Result<Tensor> {
    let (step, nyquist) = (6.4f64.ln() / 27.0, SAMPLE_RATE as f64 / 2.0);
    let edge = |index: usize| {
        let mel = (15.0 + (nyquist / 1000.0).ln() / step) * index as f64 / (bands + 1) as f64;
        if mel < 15.0 { mel * 200.0 / 3.0 } else { 1000.0 * ((mel - 15.0) * step).exp() }
    };
    table(BINS, bands, |bin, band| {
        let (hertz, [low, peak, high]) =
            (nyquist * bin as f64 / (BINS - 1) as f64, [band, band + 1, band + 2].map(edge));
        ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak)).max(0.0) * 2.0
            / (high - low)
    })
}

fn table(
    rows: usize,
    columns: usize,
    value: impl Fn(usize, usize) -> f64,
) -> candle_core::Result<Tensor> {
    let values = (0..rows * columns).map(|at| value(at / columns, at % columns) as f32);
    Tensor::from_vec(values.collect(), (rows, columns), &Device::Cpu)
}
