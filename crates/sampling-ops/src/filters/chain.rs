//! Several filters as one op.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::{DType, Module, Tensor};
use sampling_params::{SamplingParams, refuse, require};

use super::link::{Filter, Link};
use super::settings::Settings;
use super::start;
use crate::Error;
use crate::device::{check_not_capturing, empty, is_capturing};
use crate::plain::kind::Kind;
use crate::plain::rows::checked_matrix;
use crate::plain::{PerRow, drop_padding};
use crate::program::filter::{FilterCall, FilterKernel, Output};

/// Filters that run as one op, in the order in which they were added.
///
/// The result is that of calling the filters one after another. But no logits are written between them,
/// and each truncation leaves the later filters less to do, so a chain costs about as much as one filter.
/// A chain is a candle [`Module`]. Building one copies no tensor, so it is cheap to build one for each step.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use sampling_ops::filters::{Chain, PerRow};
///
/// let device = Device::Cpu;
/// let mut chain = Chain::new()
///     .temperature(&PerRow::scalar(0.5, &device)?)
///     .top_k(&PerRow::scalar(2, &device)?);
///
/// let logits = Tensor::new(&[[1f32, 3., 2.], [1., 3., 2.]], &device)?;
/// let gone = f32::NEG_INFINITY;
/// assert_eq!(logits.apply(&chain)?.to_vec2::<f32>()?, [[gone, 6., 4.], [gone, 6., 4.]]);
///
/// // From now on, each row has a top-k of its own.
/// chain.set(&PerRow::<sampling_ops::filters::kind::TopK>::new(&[1, 3], &device)?)?;
/// assert_eq!(logits.apply(&chain)?.to_vec2::<f32>()?, [[gone, 6., gone], [2., 6., 4.]]);
/// # Ok::<(), sampling_ops::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Chain {
    /// The requests' own settings, if the chain was built from those. They run before the links.
    settings: Option<Settings>,
    links: Vec<Link>,
    /// Whether a CUDA graph holds the chain's values, which must then stay as they are.
    is_captured: AtomicBool,
}

impl Chain {
    /// Returns a chain with no filters, which only converts the logits to f32.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the chain that does to a row what a sampler would do before its draw. `params` has one
    /// request for each row, or one for all rows. Columns past `vocab_size` are dropped as padding.
    ///
    /// The chain has the requests' allowed and banned tokens, `logit_bias`, `remove_invalid_values`, and
    /// all their stages in their order. The penalties and DRY read the [histories](Self::set_histories),
    /// which start empty. Settings that change no logit, such as `seed`, `max_tokens` and `logprobs`, are
    /// no concern of a chain's. More filters can be appended.
    ///
    /// ```
    /// use candle_core::{Device, Tensor};
    /// use sampling_ops::filters::Chain;
    /// use sampling_params::SamplingParams;
    ///
    /// let params = SamplingParams::builder().repetition_penalty(2.0).top_k(2).build()?;
    /// let mut chain = Chain::from_params(&[params], 3)?;
    /// chain.set_histories(&[([0], [1])])?; // a prompt, and the output so far
    /// let logits = chain.apply(&Tensor::new(&[2f32, 8., 3.], &Device::Cpu)?)?;
    /// assert_eq!(logits.to_vec1::<f32>()?, [f32::NEG_INFINITY, 4., 3.]);
    /// # Ok::<(), sampling_ops::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if a request is invalid for `vocab_size`. It also fails, with the setting's name, if a request
    /// changes its logits in a way that takes a sampler: by a grammar, banned words, `min_tokens`,
    /// guidance, a selector, a watermark and the like. A chain has no vocabulary and no noise, so DRY
    /// needs its breakers as ids, and `xtc_probability` must be 0 or 1.
    pub fn from_params(params: &[SamplingParams], vocab_size: usize) -> Result<Self, Error> {
        Ok(Self { settings: Some(Settings::new(params, vocab_size)?), ..Self::default() })
    }

    pub(super) fn then(mut self, link: Link) -> Self {
        self.links.push(link);
        self
    }

    /// Replaces the values of one parameter, in every appended filter that was given it. The new values
    /// can be for another number of rows.
    ///
    /// # Errors
    ///
    /// Fails if no appended filter has the parameter, or with [`Error::Captured`] if a CUDA graph has
    /// captured the chain.
    pub fn set<K: Kind>(&mut self, values: &PerRow<K>) -> Result<(), Error> {
        self.check_not_captured()?;
        let advice =
            if self.settings.is_some() { "; use set_params for a request's values" } else { "" };
        let mut names = Vec::new();
        for argument in self.links.iter_mut().flat_map(Link::arguments_mut) {
            if argument.name == K::NAME {
                *argument = values.values.clone();
            }
            names.push(argument.name);
        }
        require!(
            names.contains(&K::NAME),
            "the parameter to set",
            K::NAME,
            "one that the chain's appended filters were given: [{}]{advice}",
            names.join(", ")
        );
        Ok(())
    }

    /// Replaces the requests of a chain that was built [from them](Self::from_params). There can be another
    /// number of them. The histories stay as they are, so [set](Self::set_histories) those too when a row
    /// gets a new request.
    ///
    /// # Errors
    ///
    /// Fails, and changes nothing, for requests that `from_params` would refuse. It also fails if the
    /// chain was not built from requests, or with [`Error::Captured`] if a CUDA graph has captured it.
    pub fn set_params(&mut self, params: &[SamplingParams]) -> Result<(), Error> {
        self.settings_mut("set_params")?.set_params(params)
    }

    /// Gives a chain that was built [from requests](Self::from_params) each row's prompt and its output so
    /// far, or one such pair for all rows. Ids past the vocabulary are not penalised.
    ///
    /// # Errors
    ///
    /// Fails if the chain was not built from requests, or with [`Error::Captured`] if a CUDA graph has
    /// captured it.
    pub fn set_histories(
        &mut self,
        histories: &[(impl AsRef<[u32]>, impl AsRef<[u32]>)],
    ) -> Result<(), Error> {
        let histories = histories.iter().map(|(prompt, output)| (prompt.as_ref(), output.as_ref()));
        self.settings_mut("set_histories")?.set_histories(histories);
        Ok(())
    }

    /// Returns the requests' settings, for a change by the method named `method`.
    fn settings_mut(&mut self, method: &str) -> Result<&mut Settings, Error> {
        self.check_not_captured()?;
        match &mut self.settings {
            Some(settings) => Ok(settings),
            None => {
                refuse!("the chain", "built from filters", "built by from_params, for {method}")
            }
        }
    }

    fn check_not_captured(&self) -> Result<(), Error> {
        if self.is_captured.load(Relaxed) { Err(Error::Captured) } else { Ok(()) }
    }

    /// Runs the chain on the logits' device. [`Module::forward`] does the same, with candle's type of error.
    ///
    /// # Errors
    ///
    /// Fails as any of the chain's [filters](super#errors) would. It also fails if guidance or
    /// `remove_invalid_values` comes too late in the chain. A chain of requests fails if the logits are
    /// narrower than the vocabulary, or if the requests or the histories are neither one nor one for each row.
    pub fn apply(&self, logits: &Tensor) -> Result<Tensor, Error> {
        let logits = &self.checked_input(logits)?;
        let row_count = checked_matrix(logits)?.dim(0)?;
        let rows = match &self.settings {
            Some(settings) if row_count > 0 => settings.rows(row_count)?,
            _ => Vec::new(),
        };
        let Some((kernel, mut call)) = start(logits)? else { return self.apply_plain(logits) };
        for (row, program) in rows.iter().zip(&mut call.programs) {
            row.lower(program);
        }
        for link in &self.links {
            if matches!(link.filter, Filter::SynthId(_)) && !kernel.plays_rounds() {
                check_not_capturing(logits.device())?;
                call = FilterCall::new(&link.apply_plain(&run(&*kernel, &call)?)?)?;
                continue;
            }
            if !kernel.has_room(&call, link.has_table()) {
                call = FilterCall::new(&run(&*kernel, &call)?)?;
            }
            link.lower(&mut call)?;
        }
        self.finish(&run(&*kernel, &call)?, logits)
    }

    /// Gives the `filtered` matrix the shape of `logits`. If a CUDA graph has captured the ops that made
    /// it, the chain's values are frozen from now on.
    fn finish(&self, filtered: &Tensor, logits: &Tensor) -> Result<Tensor, Error> {
        if is_capturing(logits.device())? {
            self.is_captured.store(true, Relaxed);
        }
        Ok(filtered.reshape(logits.shape())?)
    }

    /// Runs the [plain form](super::plain) of each of the chain's filters in turn.
    ///
    /// # Errors
    ///
    /// Fails for the same arguments as [`apply`](Self::apply): those that a filter refuses, a filter that comes
    /// too late, and requests or histories that do not fit the logits.
    pub fn apply_plain(&self, logits: &Tensor) -> Result<Tensor, Error> {
        let logits = self.checked_input(logits)?;
        let mut matrix = checked_matrix(&logits)?;
        if matrix.dim(0)? == 0 {
            return Ok(empty(logits.shape(), DType::F32, logits.device())?);
        }
        // Converting f32 logits would share their storage, so a chain that may have nothing to do copies them.
        if self.links.is_empty() {
            matrix = matrix.force_contiguous()?;
        }
        if let Some(settings) = &self.settings {
            matrix = settings.apply_plain(&matrix)?;
        }
        for link in &self.links {
            matrix = link.apply_plain(&matrix)?;
        }
        self.finish(&matrix.to_dtype(DType::F32)?, &logits)
    }

    /// Checks the order of the links, and returns the logits without their padding.
    ///
    /// Guidance and `remove_invalid_values` both work on the model's own logits. A kernel could not run either
    /// after a truncation, which forgets the tokens that it removes.
    fn checked_input(&self, logits: &Tensor) -> Result<Tensor, Error> {
        for (place, link) in self.links.iter().enumerate() {
            let earlier = &self.links[..place];
            let is_guidance = |link: &Link| matches!(link.filter, Filter::Guidance(_));
            let (name, is_in_place, expected) = match link.filter {
                Filter::Guidance(_) => ("guidance", earlier.is_empty(), "first"),
                Filter::RemoveInvalidValues => (
                    "remove_invalid_values",
                    earlier.iter().all(is_guidance),
                    "first, or just after guidance",
                ),
                _ => continue,
            };
            require!(self.settings.is_none(), name, "after the requests' settings", "{expected}");
            require!(is_in_place, name, format!("filter {} of the chain", place + 1), "{expected}");
        }
        match &self.settings {
            Some(settings) => drop_padding(logits, settings.vocab_size()),
            None => Ok(logits.clone()),
        }
    }
}

/// Runs the call, and returns its filtered logits as a matrix.
fn run(kernel: &dyn FilterKernel, call: &FilterCall<'_>) -> candle_core::Result<Tensor> {
    kernel.filter(call, Output::Logits)?.floats(call.logits.dims())
}

impl Module for Chain {
    fn forward(&self, logits: &Tensor) -> candle_core::Result<Tensor> {
        Ok(self.apply(logits)?)
    }
}

/// A clone shares the chain's tensors, and no graph has captured it.
impl Clone for Chain {
    fn clone(&self) -> Self {
        Self { settings: self.settings.clone(), links: self.links.clone(), ..Self::default() }
    }
}

/// Shows no argument, because a watermark's would give its key away.
impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain")
            .field("has_requests", &self.settings.is_some())
            .field("filters", &self.links.len())
            .finish_non_exhaustive()
    }
}
