//! A model's LM head, which can bound its logits before it computes any.
//!
//! [`coarse`] is the 8-bit copy and its bounds, [`dot`] its integer products, [`product`] has the true
//! logits, and [`rows`] keeps what one call has computed.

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
    /// Contiguous.
    weights: Tensor,
    /// In f32.
    bias: Option<Tensor>,
    scale: f32,
    soft_cap: Option<f32>,
    /// Only on the CPU.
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
    /// The rows of logits that were asked for.
    pub rows: u64,
    /// The logits that were computed from the weights themselves.
    pub logits: u64,
}

impl Head {
    /// For the logits `hidden · embeddingᵀ + bias`, with a `[columns, width]` embedding in f32, bf16 or f16, and a
    /// `[columns]` bias. A contiguous embedding is shared and not copied, so do not change it in place afterwards.
    ///
    /// # Errors
    ///
    /// A shape, dtype or device does not fit, or a value is not finite.
    pub fn new(embedding: &Tensor, bias: Option<&Tensor>) -> Result<Self, Error> {
        let &[columns @ 1..=usize::MAX, 1..=usize::MAX] = embedding.dims() else {
            return Err(Error::shape(
                "embedding",
                embedding.dims(),
                "[columns, width], each at least 1".into(),
            ));
        };
        check_dtype("embedding", embedding)?;
        let mut biases = vec![0.0; columns];
        if let Some(bias) = bias {
            if bias.dims() != [columns] {
                return Err(Error::shape("bias", bias.dims(), format!("[{columns}]")));
            }
            check_dtype("bias", bias).and(check_device(embedding, bias))?;
            biases = bias.to_dtype(DType::F32)?.to_vec1::<f32>()?;
            if let Some(at) = biases.iter().position(|bias| !bias.is_finite()) {
                refuse!(&format!("bias[{at}]"), biases[at], "finite");
            }
        }
        let mut head = Self {
            weights: embedding.contiguous()?,
            bias: bias.map(|bias| bias.to_dtype(DType::F32)).transpose()?,
            scale: 1.0,
            soft_cap: None,
            coarse: None,
            counters: Arc::default(),
        };
        let faulty_row = match embedding.device().is_cpu() {
            true => head
                .with_weights(|weights| Coarse::new(weights, biases))
                .map(|coarse| head.coarse = Some(coarse.into()))
                .err(),
            false => first_faulty_row(&head.weights)?,
        };
        faulty_row.map_or(Ok(head), |row| {
            refuse!(&format!("a weight in row {row} of embedding"), "infinite or NaN", "finite")
        })
    }

    /// Multiplies the logits, bias included, as Cohere's `logit_scale` does.
    ///
    /// # Errors
    ///
    /// It is not finite and above 0.
    pub fn with_scale(self, scale: f32) -> Result<Self, Error> {
        range::POSITIVE.check("scale", scale)?;
        Ok(Self { scale, ..self })
    }

    /// Ends with cap · tanh(logit / cap), as Gemma's `final_logit_softcapping` does.
    ///
    /// # Errors
    ///
    /// It is not finite and above 0.
    pub fn with_soft_cap(self, cap: f32) -> Result<Self, Error> {
        range::POSITIVE.check("soft_cap", cap)?;
        Ok(Self { soft_cap: Some(cap), ..self })
    }

    /// How many logits it has really computed.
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

    pub(crate) fn columns(&self) -> usize {
        self.weights.dims()[0]
    }

    fn width(&self) -> usize {
        self.weights.dims()[1]
    }

    pub(crate) fn check(&self, hidden: &Tensor) -> Result<(), Error> {
        if rows_and_columns("hidden", hidden)?.1 != self.width() {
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

    /// The bounds of the first `columns` logits of each state, on the CPU. A state that is too large, or not
    /// finite, has none.
    pub(crate) fn bounds(&self, states: &[&[f32]], columns: usize) -> Vec<Option<Bounds>> {
        let Some(coarse) = &self.coarse else { unreachable!("only the CPU kernel asks") };
        coarse.bounds(states, columns, |lower, upper| {
            self.finish(lower);
            self.finish(upper);
            // The library's tanh need not be monotonic in its last bits.
            if let Some(slack) = self.soft_cap.map(|cap| 4.0 * f32::EPSILON * cap) {
                lower
                    .iter_mut()
                    .zip(upper)
                    .for_each(|(lower, upper)| (*lower, *upper) = (*lower - slack, *upper + slack));
            }
        })
    }

    /// The scale and the cap.
    fn finish(&self, logits: &mut [f32]) {
        if self.scale != 1.0 {
            logits.iter_mut().for_each(|logit| *logit *= self.scale);
        }
        if let Some(cap) = self.soft_cap {
            logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
    }

    /// Lends the weights, which are on the CPU.
    fn with_weights<T>(&self, read: impl FnOnce(Source<'_>) -> T) -> T {
        let (storage, layout) = self.weights.storage_and_layout();
        let values = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => Source::F32(values),
            Storage::Cpu(CpuStorage::BF16(values)) => Source::Bf16(values),
            Storage::Cpu(CpuStorage::F16(values)) => Source::F16(values),
            _ => unreachable!("the dtype and the device have been checked"),
        };
        read(values.slice(layout.start_offset()..layout.start_offset() + self.weights.elem_count()))
    }
}

fn check_dtype(name: &'static str, tensor: &Tensor) -> Result<(), Error> {
    Error::check_logits_dtype(tensor.dtype()).map_err(|_| Error::DType {
        name,
        found: tensor.dtype(),
        expected: "f32, bf16 or f16",
    })
}

fn check_device(weights: &Tensor, other: &Tensor) -> Result<(), Error> {
    let (lhs, rhs) = (weights.device().location(), other.device().location());
    match weights.device().same_device(other.device()) {
        true => Ok(()),
        false => Err(candle_core::Error::DeviceMismatchBinaryOp { lhs, rhs, op: "head" }.into()),
    }
}

/// On a GPU, a few rows at a time. Only a value that is not finite differs from itself by anything but 0.
fn first_faulty_row(weights: &Tensor) -> candle_core::Result<Option<usize>> {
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

    /// Values with outliers, in a scale that is now and then extreme.
    fn values(rng: &mut StdRng, count: usize, scale: f32) -> Vec<f32> {
        let outliers = rng.random_range(0.0..0.05);
        (0..count)
            .map(|_| {
                scale
                    * rng.random_range(-1.0..1.0)
                    * if rng.random_bool(outliers) { 300.0 } else { 1.0 }
            })
            .collect()
    }

    #[test]
    fn every_logit_is_within_its_bounds_and_some_are_near_them() {
        let (mut rng, mut closest, mut bounded) = (StdRng::seed_from_u64(1), 0.0f64, 0);
        for case in 0..600 {
            let (columns, width) = (rng.random_range(1..150), [1, 2, 3, 17, 64, 131][case % 6]);
            let mut scale =
                || if rng.random_bool(0.6) { 1.0 } else { 10f32.powi(rng.random_range(-42..30)) };
            let (dtype, scales) =
                ([DType::F32, DType::BF16, DType::F16][case / 6 % 3], [scale(), scale(), scale()]);
            let mut weights = values(
                &mut rng,
                columns * width,
                if dtype == DType::F16 { scales[0].min(1.0) } else { scales[0] },
            );
            for row in 0..columns {
                match rng.random_range(0..12) {
                    0 => weights[row * width..][..width].fill(0.0),
                    1 => weights.copy_within(..width, row * width),
                    2 => weights[row * width..][..width]
                        .iter_mut()
                        .for_each(|weight| *weight *= 1e-6),
                    _ => {}
                }
            }
            let weights = Tensor::from_vec(weights, (columns, width), &Device::Cpu)
                .unwrap()
                .to_dtype(dtype)
                .unwrap();
            let (biases, state) =
                (values(&mut rng, columns, scales[1]), values(&mut rng, width, scales[2]));
            let rows: Vec<Vec<f32>> = weights.to_dtype(DType::F32).unwrap().to_vec2().unwrap();
            for level in crate::simd::levels() {
                crate::simd::level::set_thread_simd_level(level);
                let head =
                    Head::new(&weights, Some(&Tensor::new(&biases[..], &Device::Cpu).unwrap()))
                        .unwrap();
                let Some(Bounds { lower, upper }) = &head.bounds(&[&state], columns).remove(0)
                else {
                    continue;
                };
                let computed = head.logits_of(&state, &Vec::from_iter(0..columns as u32));
                for (id, row) in rows.iter().enumerate() {
                    let products = row
                        .iter()
                        .zip(&state)
                        .map(|(&weight, &value)| f64::from(weight) * f64::from(value));
                    let (exact, range) = (
                        products.sum::<f64>() + f64::from(biases[id]),
                        f64::from(lower[id])..=f64::from(upper[id]),
                    );
                    assert!(
                        range.contains(&exact) && range.contains(&computed[id].into()),
                        "case {case}: {exact} in {range:?}"
                    );
                    closest = closest.max(
                        (2.0 * exact - range.start() - range.end()).abs()
                            / (range.end() - range.start()),
                    );
                }
                bounded += 1;
            }
        }
        // So a bound that was a tenth narrower would fail above.
        assert!(closest > 0.9 && bounded > 1000, "{closest}, {bounded}");
    }
}
