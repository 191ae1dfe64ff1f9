//! A model's LM head, which can bound its logits before it computes any.
//!
//! [`weights`] reads the model's own weights, which [`blocks`] decodes if they are quantised, and [`product`] computes
//! true logits from them and the [`states`]. [`coarse`] has the rounded copy and the bounds that it gives, and [`dot`] has that copy's
//! integer products. [`ledger`] says when the bounds are worth trying, and [`rows`] keeps what one call has computed.

mod blocks;
mod coarse;
mod dot;
mod ledger;
mod product;
mod rows;
mod states;
#[cfg(test)]
mod tests;
mod weights;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Tensor};
use sampling_params::{range, refuse};

use crate::device::rows_and_columns;
use crate::{Error, simd};
use coarse::Coarse;
pub(crate) use coarse::{Bounds, RowBuffer, Tightness};
use ledger::Ledger;
pub(crate) use ledger::{Budget, Prices};
use product::for_each_piece;
pub use product::project;
pub use rows::ComputedRows;
pub(crate) use rows::HeadRows;
use weights::Weights;

/// A model's LM head. Sampling from its [`logits`](Self::logits) gives the tokens that the whole product
/// would, except where rounding decides a near-tie.
///
/// On the CPU it reads a 4-bit copy of the weights, which bounds every logit, and then computes only those that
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
    weights: Weights,
    /// The `[columns]` bias, in f32.
    bias: Option<Tensor>,
    /// The factor by which each logit is multiplied, after its bias and before the cap.
    scale: f32,
    soft_cap: Option<f32>,
    /// `None` unless the head is on the CPU.
    on_cpu: Option<Arc<OnCpu>>,
    counters: Arc<Counters>,
}

/// What only a head on the CPU has.
struct OnCpu {
    coarse: Coarse,
    /// The bias of each token. It is empty if the head has none.
    biases: Vec<f32>,
    ledger: Ledger,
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
        check_matrix(embedding.dims())?;
        check_dtype("embedding", embedding)?;
        Self::of(Weights::Floats(embedding.contiguous()?), bias)
    }

    /// Makes a head for `[columns, width]` weights of any type that candle reads from GGUF files, such as a model's `output.weight`, with a
    /// `[columns]` bias. The weights are shared and not copied. Hidden states are in f32.
    ///
    /// On the CPU, the logits are those of the dequantised weights. candle's `QMatMul` also rounds the hidden state to
    /// 8 bits, so its logits differ a little from these. On a GPU the head runs that product.
    ///
    /// ```
    /// # use candle_core::quantized::{GgmlDType, QTensor};
    /// # use candle_core::{Device, Tensor};
    /// # let embedding = Tensor::randn(0f32, 1.0, (1000, 64), &Device::Cpu)?;
    /// let weights = std::sync::Arc::new(QTensor::quantize(&embedding, GgmlDType::Q8_0)?);
    /// let head = sampling_ops::Head::from_quantized(weights, None)?;
    /// # Ok::<(), sampling_ops::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if `weights` is not a matrix with at least one row and one column, or has a value that is not finite. It
    /// also fails if `bias` has another length or device, is not f32, bf16 or f16, or has a value that is not finite.
    pub fn from_quantized(weights: Arc<QTensor>, bias: Option<&Tensor>) -> Result<Self, Error> {
        let (columns, width) = check_matrix(weights.shape().dims())?;
        // A `QTensor` can be given a shape that its storage does not have.
        let dtype = weights.dtype();
        let stored = weights.storage_size_in_bytes() / dtype.type_size() * dtype.block_size();
        if columns.saturating_mul(width) > stored {
            let expected = format!("one of at most {stored} weights, as its storage has");
            return Err(Error::shape("embedding", weights.shape().dims(), expected));
        }
        Self::of(Weights::Quantized(weights), bias)
    }

    /// Makes a head for weights whose shape and dtype have been checked.
    fn of(weights: Weights, bias: Option<&Tensor>) -> Result<Self, Error> {
        let columns = weights.dims()[0];
        let device = weights.device();
        let biases =
            bias.map(|bias| read_biases(bias, &device, columns)).transpose()?.unwrap_or_default();
        let mut on_cpu = None;
        if device.is_cpu() {
            // A quantised row is hardly more to read than a row of the low plane, so such weights go without one.
            let has_low_plane = matches!(weights, Weights::Floats(_));
            // Rounding the weights reads them all, so it finds any that is not finite.
            let coarse = weights
                .with_rows(|rows| Coarse::new(rows, columns, has_low_plane))
                .or_else(refuse_row)?;
            on_cpu = Some(Arc::new(OnCpu { coarse, biases, ledger: Ledger::default() }));
        } else if let Some(row) = first_faulty_row(&weights)? {
            return refuse_row(row);
        }
        let bias = bias.map(|bias| bias.to_dtype(DType::F32)).transpose()?;
        Ok(Self { weights, bias, scale: 1.0, soft_cap: None, on_cpu, counters: Arc::default() })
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

    /// Returns how many bytes the head's rounded copy of the weights takes. A head on a GPU has no copy.
    pub fn copy_bytes(&self) -> usize {
        self.on_cpu.as_ref().map_or(0, |on_cpu| on_cpu.coarse.bytes())
    }

    fn count_rows(&self, rows: usize) {
        self.counters.rows.fetch_add(rows as u64, Relaxed);
    }

    fn count_logits(&self, logits: usize) {
        self.counters.logits.fetch_add(logits as u64, Relaxed);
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
        if ![DType::F32, self.weights.dtype_of_states()].contains(&hidden.dtype()) {
            return Err(Error::DType {
                name: "hidden",
                found: hidden.dtype(),
                expected: "that of the embedding, or f32",
            });
        }
        check_device(&self.weights.device(), hidden)
    }

    /// The parts of a head on the CPU. Only the CPU kernel asks for them, and only of such a head.
    fn on_cpu(&self) -> &OnCpu {
        let Some(on_cpu) = &self.on_cpu else { unreachable!("the head is on the CPU") };
        on_cpu
    }

    /// What the first `columns` logits of this many `states` cost, by the whole product and by bounds.
    pub(crate) fn prices(&self, states: usize, columns: usize) -> Prices {
        Prices::new(
            self.weights.with_rows(|rows| rows.cost_of_weight()),
            columns,
            self.width(),
            states,
        )
    }

    /// The account by which the head chooses between its bounds and the whole product.
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.on_cpu().ledger
    }

    /// Returns bounds on the first `columns` logits of each state. A state that is too large, or
    /// not finite, gets `None`. The head must be on the CPU.
    pub(crate) fn bounds(&self, states: &[&[f32]], columns: usize) -> Vec<Option<Bounds>> {
        self.on_cpu()
            .coarse
            .bounds(states, columns, |first, upper| self.finish_bounds(first.., upper))
    }

    /// Whether a bound can be made [tight](Tightness::Tight) for much less than its logit costs.
    pub(crate) fn can_tighten(&self) -> bool {
        self.on_cpu().coarse.has_low_plane()
    }

    /// Makes the loose bounds of `ids` tight. The head must [be able to](Self::can_tighten).
    pub(crate) fn tighten(&self, bounds: &mut Bounds, ids: &[u32]) {
        let level = simd::level::current();
        let tight = for_each_piece(ids, self.width() / 4, |ids, upper| {
            self.on_cpu().coarse.tighten(level, bounds, ids, upper);
            self.finish_bounds(ids.iter().map(|&id| id as usize), upper);
        });
        for (&id, tight) in ids.iter().zip(tight) {
            bounds.upper[id as usize] = bounds.upper[id as usize].min(tight);
            bounds.tightness[id as usize] = Tightness::Tight;
        }
    }

    /// Replaces the bounds of `ids` with their true logits for `state`.
    pub(crate) fn make_exact(&self, state: &[f32], bounds: &mut Bounds, ids: &[u32]) {
        for (&id, logit) in ids.iter().zip(self.logits_of(state, ids)) {
            bounds.upper[id as usize] = logit;
            bounds.tightness[id as usize] = Tightness::Exact;
        }
    }

    /// Applies the bias, the scale and the cap to the upper bounds of the tokens `ids`.
    ///
    /// Rounding never reverses the order of two numbers, so a bound that goes through the same steps as its logit stays
    /// above it.
    fn finish_bounds(&self, ids: impl IntoIterator<Item = usize>, upper: &mut [f32]) {
        self.finish(ids, upper);
        if let Some(cap) = self.soft_cap {
            // The standard library's tanh need not be monotonic in its last bits, so the bounds are raised by a few of those.
            for upper in upper {
                *upper += 4.0 * f32::EPSILON * cap;
            }
        }
    }

    /// Applies the bias, the scale and then the soft cap to the products of the tokens `ids`.
    fn finish(&self, ids: impl IntoIterator<Item = usize>, logits: &mut [f32]) {
        let biases = &self.on_cpu().biases;
        if !biases.is_empty() {
            for (logit, id) in logits.iter_mut().zip(ids) {
                *logit += biases[id];
            }
        }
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
}

/// Returns the `columns` and the `width` of an embedding with these dimensions, unless it is no matrix or is empty.
fn check_matrix(dims: &[usize]) -> Result<(usize, usize), Error> {
    match *dims {
        [columns @ 1..=usize::MAX, width @ 1..=usize::MAX] => Ok((columns, width)),
        _ => Err(Error::shape("embedding", dims, "[columns, width], each at least 1".into())),
    }
}

/// Checks a bias for an embedding on `device` that has `columns` rows, and returns its values as f32.
fn read_biases(bias: &Tensor, device: &Device, columns: usize) -> Result<Vec<f32>, Error> {
    if bias.dims() != [columns] {
        return Err(Error::shape("bias", bias.dims(), format!("[{columns}]")));
    }
    check_dtype("bias", bias)?;
    check_device(device, bias)?;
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

fn check_device(of_weights: &Device, other: &Tensor) -> Result<(), Error> {
    if of_weights.same_device(other.device()) {
        return Ok(());
    }
    let lhs = of_weights.location();
    let rhs = other.device().location();
    Err(candle_core::Error::DeviceMismatchBinaryOp { lhs, rhs, op: "head" }.into())
}

/// Finds the first row of weights on a GPU that has a value that is not finite.
///
/// Each weight is subtracted from itself, or multiplied by 0 if it is quantised. That gives 0 for a finite weight and NaN for
/// any other, so only one sum for each row has to be read back.
fn first_faulty_row(weights: &Weights) -> candle_core::Result<Option<usize>> {
    /// How many rows are checked at a time, so that no whole copy of the weights is made.
    const ROWS: usize = 8192;
    let weights = match weights {
        Weights::Floats(weights) => weights,
        Weights::Quantized(quantized) => {
            let zeros = Tensor::zeros((1, weights.dims()[1]), DType::F32, &weights.device())?;
            let sums =
                product::quantized_on_gpu(quantized, &zeros)?.flatten_all()?.to_vec1::<f32>()?;
            return Ok(sums.iter().position(|&sum| sum != 0.0));
        }
    };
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
        f.debug_struct("Head").field("shape", &self.weights.dims()).finish_non_exhaustive()
    }
}
