//! The bounds and the decoders, against plain sums and candle.

use candle_core::quantized::GgmlDType;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

/// Returns `count` values of about the size `scale`, a few of which are far larger.
fn values(rng: &mut StdRng, count: usize, scale: f32) -> Vec<f32> {
    let outliers = rng.random_range(0.0..0.05);
    let value = |_| {
        let plain = scale * rng.random_range(-1.0..1.0);
        plain * if rng.random_bool(outliers) { 300.0 } else { 1.0 }
    };
    (0..count).map(value).collect()
}

/// Returns a scale that is usually 1, and otherwise of any size.
fn random_scale(rng: &mut StdRng) -> f32 {
    if rng.random_bool(0.6) { 1.0 } else { 10f32.powi(rng.random_range(-42..30)) }
}

/// Returns f32 weights in which some rows are zero, some repeat the first, and some are tiny. The first column may be quiet.
fn random_weights(rng: &mut StdRng, columns: usize, width: usize, scale: f32) -> Tensor {
    let mut weights = values(rng, columns * width, scale);
    for row in 0..columns {
        match rng.random_range(0..12) {
            0 => weights[row * width..][..width].fill(0.0),
            1 => weights.copy_within(..width, row * width),
            2 => {
                for weight in &mut weights[row * width..][..width] {
                    *weight *= 1e-6;
                }
            }
            _ => {}
        }
    }
    if rng.random_bool(0.3) {
        for weight in weights.iter_mut().step_by(width) {
            *weight *= 1e-3;
        }
    }
    Tensor::from_vec(weights, (columns, width), &Device::Cpu).unwrap()
}

fn exact_logit(weights: &[f32], state: &[f32], bias: f32) -> f64 {
    let product = |(&weight, &value): (&f32, &f32)| f64::from(weight) * f64::from(value);
    weights.iter().zip(state).map(product).sum::<f64>() + f64::from(bias)
}

/// Checks that each logit of `state` is under its loose bound and its tight one, at every level. `rows` are the
/// weights in f32. It returns the largest share of a loose radius that a logit has used, if the state has bounds.
fn check_bounds(
    make_head: impl Fn() -> Head,
    rows: &Tensor,
    biases: &[f32],
    state: &[f32],
) -> Option<f64> {
    let rows: Vec<Vec<f32>> = rows.to_dtype(DType::F32).unwrap().to_vec2().unwrap();
    let ids = Vec::from_iter(0..rows.len() as u32);
    let opposite: Vec<f32> = state.iter().map(|value| -value).collect();
    let mut closest = 0.0f64;
    for level in simd::levels() {
        simd::level::set_thread_simd_level(level);
        let head = make_head();
        // The first four states are multiplied together, and the fifth by itself.
        let states = [&opposite, &opposite, state, &opposite, state];
        let [_, Some(mirrored), Some(together), _, Some(mut bounds)] =
            <[_; 5]>::try_from(head.bounds(&states, rows.len())).ok()?
        else {
            return None;
        };
        assert_eq!(*together.upper, *bounds.upper);
        let loose = bounds.upper.clone();
        if head.can_tighten() {
            head.tighten(&mut bounds, &ids);
        }
        let computed = head.logits_of(state, &ids);
        for (id, row) in rows.iter().enumerate() {
            let exact = exact_logit(row, state, biases[id]);
            let upper = bounds.upper[id];
            assert!(
                computed[id] <= upper && exact as f32 <= upper.next_up(),
                "{exact} under {upper}"
            );
            // The bound for the opposite state is a lower bound for this one.
            let lower = 2.0 * f64::from(biases[id]) - f64::from(mirrored.upper[id]);
            let radius = (f64::from(loose[id]) - lower) / 2.0;
            if radius > 1e-3 * exact.abs() {
                closest = closest.max((exact - lower - radius) / radius);
            }
        }
    }
    Some(closest)
}

#[test]
fn every_logit_is_under_its_bounds_and_some_are_near_them() {
    let mut rng = StdRng::seed_from_u64(1);
    let mut shares = Vec::new();
    for case in 0..600 {
        let columns = rng.random_range(1..150);
        let width = [1, 2, 3, 17, 64, 131][case % 6];
        let dtype = [DType::F32, DType::BF16, DType::F16][case / 6 % 3];
        let mut weight_scale = random_scale(&mut rng);
        let bias_scale = random_scale(&mut rng);
        let state_scale = random_scale(&mut rng);
        if dtype == DType::F16 {
            weight_scale = weight_scale.min(1.0);
        }
        let weights =
            random_weights(&mut rng, columns, width, weight_scale).to_dtype(dtype).unwrap();
        let biases = values(&mut rng, columns, bias_scale);
        let state = values(&mut rng, width, state_scale);
        let bias = Tensor::new(&biases[..], &Device::Cpu).unwrap();
        shares.extend(check_bounds(
            || Head::new(&weights, Some(&bias)).unwrap(),
            &weights,
            &biases,
            &state,
        ));
    }
    // Some logit is so near its bound that a radius a tenth smaller would fail this test.
    assert!(shares.iter().any(|&share| share > 0.9) && shares.len() > 300, "{}", shares.len());
}

#[test]
fn a_tight_bound_is_far_nearer_its_logit_than_a_loose_one() {
    let mut rng = StdRng::seed_from_u64(2);
    let weights =
        Tensor::from_iter((0..100 * 200).map(|_| rng.random_range(-1f32..1.0)), &Device::Cpu)
            .unwrap();
    let head = Head::new(&weights.reshape((100, 200)).unwrap(), None).unwrap();
    let state: Vec<f32> = (0..200).map(|_| rng.random_range(-1.0..1.0)).collect();
    let ids = Vec::from_iter(0..100);
    let logits = head.logits_of(&state, &ids);
    let gap = |bounds: &Bounds| {
        bounds.upper.iter().zip(&logits).map(|(upper, logit)| upper - logit).sum::<f32>()
    };

    let mut bounds = head.bounds(&[&state], 100).remove(0).unwrap();
    let loose = gap(&bounds);
    head.tighten(&mut bounds, &ids);
    assert!(gap(&bounds) < loose / 12.0);
}

#[rustfmt::skip]
const GGUF_TYPES: [GgmlDType; 15] = {
    use GgmlDType::*;
    [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K]
};

#[test]
fn every_quantised_type_has_the_logits_of_its_dequantised_weights_under_its_bounds() {
    let mut rng = StdRng::seed_from_u64(3);
    for dtype in GGUF_TYPES {
        for scale in [1.0, 1e-4, 3.0] {
            let columns = rng.random_range(1..80);
            let width = dtype.block_size().max(7) * rng.random_range(1..4);
            let quantized = Arc::new(
                QTensor::quantize(&random_weights(&mut rng, columns, width, scale), dtype).unwrap(),
            );
            let floats = quantized.dequantize(&Device::Cpu).unwrap();
            let biases = values(&mut rng, columns, 1.0);
            let bias = Tensor::new(&biases[..], &Device::Cpu).unwrap();
            let state = values(&mut rng, width, 1.0);
            let ids = Vec::from_iter(0..columns as u32);
            let make_head = || {
                let expected = Head::new(&floats, Some(&bias)).unwrap().logits_of(&state, &ids);
                let head = Head::from_quantized(quantized.clone(), Some(&bias)).unwrap();
                assert_eq!(head.logits_of(&state, &ids), expected, "{dtype:?}");
                head
            };
            check_bounds(make_head, &floats, &biases, &state).unwrap();
        }
    }
}

#[test]
fn a_quantised_heads_copy_is_small_and_its_faults_are_refused() {
    let mut rng = StdRng::seed_from_u64(4);
    let weights = random_weights(&mut rng, 1000, 96, 1.0);
    let quantized =
        |weights: &Tensor| Arc::new(QTensor::quantize(weights, GgmlDType::Q8_0).unwrap());
    let head = Head::from_quantized(quantized(&weights), None).unwrap();
    assert!((0.5..=0.6).contains(&(head.copy_bytes() as f64 / weights.elem_count() as f64)));

    // These weights are finite in f32, but the scales of their blocks are past the range of an f16.
    let error = Head::from_quantized(quantized(&(&weights * 1e20).unwrap()), None).unwrap_err();
    assert!(error.to_string().contains("must be finite"), "{error}");
    assert!(Head::from_quantized(quantized(&weights.flatten_all().unwrap()), None).is_err());
    assert!(Head::from_quantized(quantized(&weights), Some(&weights)).is_err());
}
