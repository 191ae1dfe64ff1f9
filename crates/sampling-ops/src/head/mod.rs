//! A model's LM head, which can bound its logits before it computes any.
//!
//! [`coarse`] has the 8-bit copy of the weights and the bounds that it gives, and [`dot`] has that
//! copy's integer products. [`product`] computes the true logits, and [`rows`] keeps what one call
//! has computed.

mod coarse;
mod dot;
mod product;
mod rows;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::{CpuStorage, DType, Storage, Tensor};
use sampling_params::{range, refuse};

use crate::Error;
use crate::device::rows_and_columns;
use crate::simd::Source;
pub(crate) use coarse::Bounds;
use coarse::Coarse;
pub use product::project;
pub use rows::ComputedRows;
pub(crate) use rows::HeadRows;

/// A model's LM head. Sampling from its [`logits`](Self::logits) gives the tokens that the whole product
/// would, except where rounding decides a near-tie.
///
/// On the CPU it reads an 8-bit copy of the weights, which bounds every logit, and then computes only those that
/// could change the result. On a GPU it is the plain product. Clones share everything.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let embedding = Tensor::randn(0f32, 1.0, (1000, 64), &Device::Cpu)?;
/// let head = sampling_ops::Head::new(&embedding, None)?.with_soft_cap(30.0)?;
/// let hidden = Tensor::randn(0f32, 1.0, (2, 64), &Device::Cpu)?;
/// let logits = head.logits(&hidden)?; // for `Sampler::step_with` and its like
/// # Ok::<(), sampling_ops::Error>(())
/// ```
#[derive(Clone)]
pub struct Head {
    /// The `[columns, width]` embedding, which is contiguous.
    weights: Tensor,
    /// The `[columns]` bias, in f32.
    bias: Option<Tensor>,
    /// The factor by which each logit is multiplied, after its bias and before the cap.
    scale: f32,
    soft_cap: Option<f32>,
    /// The 8-bit copy of the weights. Only a head on the CPU has one.
    coarse: Option<Arc<Coarse>>,
    counters: Arc<Counters>,
}

/// The running totals of a [`HeadCounts`], which clones of a head share.
#[derive(Default)]
struct Counters {
    rows: AtomicU64,
    logits: AtomicU64,
}

/// How much work a [`Head`] and its clones have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeadCounts {
    /// How many rows of logits were asked for.
    pub rows: u64,
    /// How many logits were computed from the weights themselves, and not just bounded.
    pub logits: u64,
}

impl Head {
    /// Makes a head for the logits `hidden · embeddingᵀ + bias`. The embedding is `[columns,
    /// width]` in f32, bf16 or f16, and the bias is `[columns]`. A contiguous embedding is shared
    /// and not copied, so do not change it in place afterwards.
    ///
    /// # Errors
    ///
    /// Fails if `embedding` is not a matrix with at least one row and one column, or if `bias` has
    /// another length or device. It also fails if either tensor is not f32, bf16 or f16, or holds a
    /// value that is not finite.
    pub fn new(embedding: &Tensor, bias: Option<&Tensor>) -> Result<Self, Error> {
        let &[columns @ 1..=usize::MAX, 1..=usize::MAX] = embedding.dims() else {
            return Err(Error::shape(
                "embedding",
                embedding.dims(),
                "[columns, width], each at least 1".into(),
            ));
        };
        check_dtype("embedding", embedding)?;
        let biases = match bias {
            Some(bias) => read_biases(bias, embedding, columns)?,
            None => vec![0.0; columns],
        };
        let mut head = Self {
            weights: embedding.contiguous()?,
            bias: bias.map(|bias| bias.to_dtype(DType::F32)).transpose()?,
            scale: 1.0,
            soft_cap: None,
            coarse: None,
            counters: Arc::default(),
        };
        if embedding.device().is_cpu() {
            // Rounding the weights reads them all, so it finds any that is not finite.
            let coarse = head.with_weights(|weights| Coarse::new(weights, biases));
            head.coarse = Some(Arc::new(coarse.or_else(refuse_row)?));
        } else if let Some(row) = first_faulty_row(&head.weights)? {
            return refuse_row(row);
        }
        Ok(head)
    }

    /// Multiplies the logits, bias included, by `scale`, as Cohere's `logit_scale` does.
    ///
    /// # Errors
    ///
    /// Fails unless `scale` is finite and above 0.
    pub fn with_scale(self, scale: f32) -> Result<Self, Error> {
        range::POSITIVE.check("scale", scale)?;
        Ok(Self { scale, ..self })
    }

    /// Makes cap · tanh(logit / cap) the last step of each logit, as Gemma's
    /// `final_logit_softcapping` does.
    ///
    /// # Errors
    ///
    /// Fails unless `cap` is finite and above 0.
    pub fn with_soft_cap(self, cap: f32) -> Result<Self, Error> {
        range::POSITIVE.check("soft_cap", cap)?;
        Ok(Self { soft_cap: Some(cap), ..self })
    }

    /// Returns how many rows this head and its clones were asked for, and how many logits they
    /// really computed.
    pub fn counts(&self) -> HeadCounts {
        HeadCounts {
            rows: self.counters.rows.load(Relaxed),
            logits: self.counters.logits.load(Relaxed),
        }
    }

    fn count_rows(&self, rows: usize) {
        self.counters.rows.fetch_add(rows as u64, Relaxed);
    }

    fn count_logits(&self, logits: usize) {
        self.counters.logits.fetch_add(logits as u64, Relaxed);
    }

    pub(crate) fn is_f32(&self) -> bool {
        self.weights.dtype() == DType::F32
    }

    /// Returns the number of logits in a row, with any padding.
    pub(crate) fn columns(&self) -> usize {
        self.weights.dims()[0]
    }

    /// Returns the length of a hidden state.
    fn width(&self) -> usize {
        self.weights.dims()[1]
    }

    /// Refuses hidden states whose shape, dtype or device does not fit the weights.
    pub(crate) fn check(&self, hidden: &Tensor) -> Result<(), Error> {
        let (_, width) = rows_and_columns("hidden", hidden)?;
        if width != self.width() {
            return Err(Error::shape("hidden", hidden.dims(), format!("[rows, {}]", self.width())));
        }
        if ![DType::F32, self.weights.dtype()].contains(&hidden.dtype()) {
            return Err(Error::DType {
                name: "hidden",
                found: hidden.dtype(),
                expected: "that of the embedding, or f32",
            });
        }
        check_device(&self.weights, hidden)
    }

    /// Returns bounds on the first `columns` logits of each state. A state that is too large, or
    /// not finite, gets `None`. The head must be on the CPU.
    pub(crate) fn bounds(&self, states: &[&[f32]], columns: usize) -> Vec<Option<Bounds>> {
        let Some(coarse) = &self.coarse else { unreachable!("only the CPU kernel asks") };
        coarse.bounds(states, columns, |lower, upper| {
            self.finish(lower);
            self.finish(upper);
            if let Some(cap) = self.soft_cap {
                // The standard library's tanh need not be monotonic in its last bits, so the bounds
                // are widened by a few of those.
                let slack = 4.0 * f32::EPSILON * cap;
                for (lower, upper) in lower.iter_mut().zip(upper) {
                    *lower -= slack;
                    *upper += slack;
                }
            }
        })
    }

    /// Applies the scale and then the soft cap to logits that already have their bias.
    fn finish(&self, logits: &mut [f32]) {
        if self.scale != 1.0 {
            for logit in &mut *logits {
                *logit *= self.scale;
            }
        }
        if let Some(cap) = self.soft_cap {
            for logit in logits {
                *logit = cap * (*logit / cap).tanh();
            }
        }
    }

    /// Lends the weights to `read`, row after row. The head must be on the CPU.
    fn with_weights<T>(&self, read: impl FnOnce(Source<'_>) -> T) -> T {
        let (storage, layout) = self.weights.storage_and_layout();
        let values = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => Source::F32(values),
            Storage::Cpu(CpuStorage::BF16(values)) => Source::Bf16(values),
            Storage::Cpu(CpuStorage::F16(values)) => Source::F16(values),
            _ => unreachable!("the dtype and the device have been checked"),
        };
        let start = layout.start_offset();
        read(values.slice(start..start + self.weights.elem_count()))
    }
}

/// Checks a bias for an embedding that has `columns` rows, and returns its values as f32.
fn read_biases(bias: &Tensor, embedding: &Tensor, columns: usize) -> Result<Vec<f32>, Error> {
    if bias.dims() != [columns] {
        return Err(Error::shape("bias", bias.dims(), format!("[{columns}]")));
    }
    check_dtype("bias", bias)?;
    check_device(embedding, bias)?;
    let biases = bias.to_dtype(DType::F32)?.to_vec1::<f32>()?;
    if let Some(at) = biases.iter().position(|bias| !bias.is_finite()) {
        refuse!(&format!("bias[{at}]"), biases[at], "finite");
    }
    Ok(biases)
}

/// Returns the error for a row of the embedding that has a weight that is not finite.
fn refuse_row<T>(row: usize) -> Result<T, Error> {
    refuse!(&format!("a weight in row {row} of embedding"), "infinite or NaN", "finite")
}

/// Refuses a dtype that logits could not have either. The error calls the tensor `name`.
fn check_dtype(name: &'static str, tensor: &Tensor) -> Result<(), Error> {
    Error::check_logits_dtype(tensor.dtype()).map_err(|_| Error::DType {
        name,
        found: tensor.dtype(),
        expected: "f32, bf16 or f16",
    })
}

fn check_device(weights: &Tensor, other: &Tensor) -> Result<(), Error> {
    if weights.device().same_device(other.device()) {
        return Ok(());
    }
    let lhs = weights.device().location();
    let rhs = other.device().location();
    Err(candle_core::Error::DeviceMismatchBinaryOp { lhs, rhs, op: "head" }.into())
}

/// Finds the first row of weights on a GPU that has a value that is not finite.
///
/// It subtracts each weight from itself, which gives 0 for a finite weight and NaN for any other.
/// So only one sum for each row has to be read back.
fn first_faulty_row(weights: &Tensor) -> candle_core::Result<Option<usize>> {
    /// How many rows are checked at a time, so that no whole copy of the weights is made.
    const ROWS: usize = 8192;
    let columns = weights.dim(0)?;
    for start in (0..columns).step_by(ROWS) {
        let rows = weights.narrow(0, start, ROWS.min(columns - start))?;
        let sums = rows.sub(&rows)?.sum(1)?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        if let Some(at) = sums.iter().position(|&sum| sum != 0.0) {
            return Ok(Some(start + at));
        }
    }
    Ok(None)
}

impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head")
            .field("shape", self.weights.shape())
            .field("dtype", &self.weights.dtype())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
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

    /// Returns f32 weights in which some rows are zero, some repeat the first, and some are tiny.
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
        Tensor::from_vec(weights, (columns, width), &Device::Cpu).unwrap()
    }

    fn exact_logit(weights: &[f32], state: &[f32], bias: f32) -> f64 {
        let product = |(&weight, &value): (&f32, &f32)| f64::from(weight) * f64::from(value);
        weights.iter().zip(state).map(product).sum::<f64>() + f64::from(bias)
    }

    #[test]
    fn every_logit_is_within_its_bounds_and_some_are_near_them() {
        let mut rng = StdRng::seed_from_u64(1);
        // This is 0 for a logit in the middle of its bounds, and 1 for a logit on a bound.
        let mut closest = 0.0f64;
        let mut bounded_rows = 0;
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
            let weights = random_weights(&mut rng, columns, width, weight_scale);
            let weights = weights.to_dtype(dtype).unwrap();
            let biases = values(&mut rng, columns, bias_scale);
            let state = values(&mut rng, width, state_scale);
            let rows: Vec<Vec<f32>> = weights.to_dtype(DType::F32).unwrap().to_vec2().unwrap();

            for level in crate::simd::levels() {
                crate::simd::level::set_thread_simd_level(level);
                let bias = Tensor::new(&biases[..], &Device::Cpu).unwrap();
                let head = Head::new(&weights, Some(&bias)).unwrap();
                let Some(bounds) = head.bounds(&[&state], columns).remove(0) else { continue };
                let computed = head.logits_of(&state, &Vec::from_iter(0..columns as u32));
                for (id, row) in rows.iter().enumerate() {
                    let exact = exact_logit(row, &state, biases[id]);
                    let lower = f64::from(bounds.lower[id]);
                    let upper = f64::from(bounds.upper[id]);
                    let range = lower..=upper;
                    assert!(
                        range.contains(&exact) && range.contains(&computed[id].into()),
                        "case {case}: {exact} in {range:?}"
                    );
                    closest = closest.max((2.0 * exact - lower - upper).abs() / (upper - lower));
                }
                bounded_rows += 1;
            }
        }
        // Some logit is so near its bound that bounds a tenth narrower would fail this test.
        assert!(closest > 0.9 && bounded_rows > 1000, "{closest}, {bounded_rows}");
    }
}
