//! The filters that remove tokens by their ranks or their probabilities. Each is a [`Chain`] of one.

use candle_core::Tensor;

use super::chain::Chain;
use crate::Error;
use crate::plain::{PerRow, kind};

/// Keeps only the first rank, with its logit unchanged.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters;
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::greedy(&logits)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [0, 1, 0, 0]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns.
pub fn greedy(logits: &Tensor) -> Result<Tensor, Error> {
    Chain::new().greedy().apply(logits)
}

/// Keeps exactly the first `k` ranks, or all survivors if there are fewer. A `k` of 0 keeps every
/// token.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::top_k(&logits, &PerRow::scalar(3, &Cpu)?)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `k` is on another device, or has neither one value nor one for each
/// row.
pub fn top_k(logits: &Tensor, k: &PerRow<kind::TopK>) -> Result<Tensor, Error> {
    Chain::new().top_k(k).apply(logits)
}

/// Keeps the shortest prefix of ranks whose probabilities add up to at least `mass`. It always
/// keeps one token, or `min_keep` if that is given.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::top_p(&logits, &PerRow::scalar(0.6, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [0, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mass` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn top_p(
    logits: &Tensor,
    mass: &PerRow<kind::TopP>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().top_p(mass, min_keep).apply(logits)
}

/// Keeps the tokens with p ≥ `ratio` · p_max, and at least `min_keep` tokens.
///
/// The rule is the same as z − max ≥ ln `ratio`, so it needs no softmax.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::min_p(&logits, &PerRow::scalar(0.6, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [0, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `ratio` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn min_p(
    logits: &Tensor,
    ratio: &PerRow<kind::MinP>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().min_p(ratio, min_keep).apply(logits)
}

/// Keeps the tokens with p ≥ `a` · p_max². It always keeps one token, or `min_keep` if that is
/// given.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::top_a(&logits, &PerRow::scalar(1.0, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `a` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn top_a(
    logits: &Tensor,
    a: &PerRow<kind::TopA>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().top_a(a, min_keep).apply(logits)
}

/// Keeps the leading ranks that make up a share `h` of the entropy.
///
/// The first 100 ranks are renormalised. The filter keeps the prefix of them whose running Σ −p ln
/// p is at most `h` times their entropy. It always keeps one token, or `min_keep` if that is given.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::top_h(&logits, &PerRow::scalar(0.6, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [0, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `h` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn top_h(
    logits: &Tensor,
    h: &PerRow<kind::TopH>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().top_h(h, min_keep).apply(logits)
}

/// Keeps the tokens whose logit is at least max − `n` · σ, and at least `min_keep` tokens. σ is the
/// population standard deviation of the survivors' logits.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[6f32, 4., 2., 0.], &Cpu)?; // σ is √5
/// let kept = filters::top_n_sigma(&logits, &PerRow::scalar(1.0, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 1, 0, 0]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `n` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn top_n_sigma(
    logits: &Tensor,
    n: &PerRow<kind::TopNSigma>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().top_n_sigma(n, min_keep).apply(logits)
}

/// Keeps the tokens with p ≥ min(η, √η · exp(−H)), where H is the row's entropy. It always keeps
/// one token, or `min_keep` if that is given.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::eta_cutoff(&logits, &PerRow::scalar(0.8, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [0, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `eta` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn eta_cutoff(
    logits: &Tensor,
    eta: &PerRow<kind::EtaCutoff>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().eta_cutoff(eta, min_keep).apply(logits)
}

/// Keeps the tokens with p ≥ `epsilon`. It always keeps one token, or `min_keep` if that is given.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::epsilon_cutoff(&logits, &PerRow::scalar(0.15, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `epsilon` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn epsilon_cutoff(
    logits: &Tensor,
    epsilon: &PerRow<kind::EpsilonCutoff>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().epsilon_cutoff(epsilon, min_keep).apply(logits)
}

/// Keeps the tokens whose surprise, −ln p, is nearest to the row's entropy H.
///
/// The tokens are ordered by |−ln p − H|, from the smallest and with ties to the lower id. The
/// filter keeps the shortest prefix of that order whose probabilities add up to at least `mass`. It
/// always keeps one token, or `min_keep` if that is given.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::typical_p(&logits, &PerRow::scalar(0.45, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 0, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mass` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn typical_p(
    logits: &Tensor,
    mass: &PerRow<kind::TypicalP>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().typical_p(mass, min_keep).apply(logits)
}

/// Over all ranks, with p = 0 for removed tokens, takes dᵢ = |pᵢ − 2pᵢ₊₁ + pᵢ₊₂|. Keeps one rank,
/// and one more for each running sum of d that is at most `tfs` · Σd; at least `min_keep`.
/// A row with Σd = 0 is left as it is.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.6f32, 0.2, 0.1, 0.05, 0.05, 0.], &Cpu)?.log()?;
/// let kept = filters::tail_free(&logits, &PerRow::scalar(0.7, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 1, 0, 0, 0, 0]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `tfs` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn tail_free(
    logits: &Tensor,
    tfs: &PerRow<kind::Tfs>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().tail_free(tfs, min_keep).apply(logits)
}

/// KoboldCpp's form of [`tail_free`]: d is taken over the survivors alone, and one rank fewer is kept, but at least
/// one. If no running sum after the first is past `tfs` · Σd, all are kept.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.6f32, 0.2, 0.1, 0.05, 0.05, 0.], &Cpu)?.log()?;
/// let kept = filters::survivor_tail_free(&logits, &PerRow::scalar(0.8, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 0, 0, 0, 0, 0]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `tfs` or `min_keep` is on another device, or has neither one value nor
/// one for each row.
pub fn survivor_tail_free(
    logits: &Tensor,
    tfs: &PerRow<kind::Tfs>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().survivor_tail_free(tfs, min_keep).apply(logits)
}

/// Of the tokens with p ≥ `threshold`, removes all but the last-ranked, unless fewer than
/// `min_keep` tokens would remain.
///
/// XTC is meant to run on a random share of the steps: give a threshold of 1 to the rows that sit
/// this one out.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::xtc(&logits, &PerRow::scalar(0.15, &Cpu)?, None)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 0, 1, 0]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `threshold` or `min_keep` is on another device, or has neither one
/// value nor one for each row.
pub fn xtc(
    logits: &Tensor,
    threshold: &PerRow<kind::XtcThreshold>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    Chain::new().xtc(threshold, min_keep).apply(logits)
}

/// As [`xtc`], but leaves a row as it is if that would remove a token where `spared` is not 0.
///
/// `spared` is u8, with one row for all or one for each.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[[0.2f32, 0.4, 0.1, 0.3]; 2], &Cpu)?.log()?;
/// let spared = filters::token_mask(&[[1], [2]], 4, &Cpu)?;
/// let kept = filters::xtc_sparing(&logits, &PerRow::scalar(0.15, &Cpu)?, None, &spared)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec2::<u8>()?, [[1, 1, 1, 1], [1, 0, 1, 0]]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `threshold` or `min_keep` is on another device, or has neither one
/// value nor one for each row. `spared` must be a u8 tensor on the same device, of shape `[vocab]`,
/// `[1, vocab]` or `[rows, vocab]`.
pub fn xtc_sparing(
    logits: &Tensor,
    threshold: &PerRow<kind::XtcThreshold>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
    spared: &Tensor,
) -> Result<Tensor, Error> {
    Chain::new().xtc_sparing(threshold, min_keep, spared).apply(logits)
}

/// Keeps as many ranks as would give a surprise of `mu` bits if the row followed Zipf's law.
///
/// Zipf's exponent s is fitted to the first 100 ranks. With e = s − 1 and V the vocabulary size,
/// the filter keeps ⌊(e · 2^μ / (1 − V⁻ᵉ))^(1/s)⌋ ranks. It always keeps one token, and it keeps
/// all of them if s is 0.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = (Tensor::new(&[1f32, 2., 3., 4., 5.], &Cpu)?.log()? * -2.0)?; // s is 2
/// let kept = filters::mirostat_v1(&logits, &PerRow::scalar(2.0, &Cpu)?)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [1, 1, 0, 0, 0]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mu` is on another device, or has neither one value nor one for each
/// row.
pub fn mirostat_v1(logits: &Tensor, mu: &PerRow<kind::MirostatMu>) -> Result<Tensor, Error> {
    Chain::new().mirostat_v1(mu).apply(logits)
}

/// Keeps the tokens whose surprise, −log₂ p, is at most `mu`. It always keeps one token.
///
/// ```
/// # use candle_core::{Device::Cpu, Tensor};
/// # use sampling_ops::filters::{self, PerRow};
/// let logits = Tensor::new(&[0.2f32, 0.4, 0.1, 0.3], &Cpu)?.log()?;
/// let kept = filters::mirostat_v2(&logits, &PerRow::scalar(2.0, &Cpu)?)?;
/// assert_eq!(kept.gt(f32::MIN)?.to_vec1::<u8>()?, [0, 1, 0, 1]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mu` is on another device, or has neither one value nor one for each
/// row.
pub fn mirostat_v2(logits: &Tensor, mu: &PerRow<kind::MirostatMu>) -> Result<Tensor, Error> {
    Chain::new().mirostat_v2(mu).apply(logits)
}
