//! What one request costs, from all its settings together.
//!
//! A limit on each parameter does not bound a request, because costs multiply: each of 128 samples pays for each of 128
//! keys. So each setting declares its [share](shares) for one sample, and the sum over all the settings and samples has
//! to fit the sampler's budget. What a grammar's masks will take cannot be known beforehand, so a [`meter`] counts that
//! as it comes, against what the other settings have left.

pub(crate) mod meter;
mod shares;
mod stages;

use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams};

/// The estimate is for an output of up to this many tokens. A longer one costs more only in proportion to its length,
/// and far less than the model's own cache does.
const HORIZON: usize = 512;

/// The estimate spreads a request's rows over this many threads.
const THREADS: usize = 2;

/// An estimate of the most that a request can cost, whatever the logits. Get it from
/// [`Sampler::cost`](crate::Sampler::cost).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The work of one step of all the request's samples. A unit takes about a nanosecond on two cores of a recent
    /// server's CPU.
    pub work: u64,
    /// The memory of the request and all its samples, in bytes.
    pub bytes: u64,
}

impl Cost {
    pub(crate) const UNLIMITED: Self = Self { work: u64::MAX, bytes: u64::MAX };
    /// The budget under `untrusted_limits()`. It is a little below the aims of 50 ms and 64 MiB.
    pub(crate) const UNTRUSTED: Self = Self { work: 45_000_000, bytes: 60 << 20 };
}

/// What one setting adds to the cost of a request. Its work is for one step.
#[derive(Clone, Copy, Default)]
struct Share {
    /// The work on each sample's row. The threads share the rows.
    row_work: usize,
    /// The work for each sample that the calling thread does alone.
    sample_work: usize,
    /// The work that is kept free for the [`meter`], however many samples there are.
    metered_work: usize,
    sample_bytes: usize,
    /// The memory that the samples share, with what it takes to read and compile the setting.
    request_bytes: usize,
}

/// The facts about a request that its costs depend on.
pub(crate) struct Workload<'a> {
    /// The parameters, with the sampler's own watermark.
    pub(crate) params: &'a SamplingParams,
    /// The plan, and then that of the answer if it has other settings.
    pub(crate) plans: &'a [&'a Plan],
    pub(crate) prompt: &'a [u32],
    /// The most tokens that the length limits allow, if there are any limits.
    pub(crate) longest_output: Option<usize>,
    /// Whether the sampler or the request has markers for the thinking, or the sampler has a format of calls.
    pub(crate) has_markup: bool,
    /// Whether the watermark in `params` is the sampler's.
    pub(crate) has_operators_mark: bool,
}

impl Workload<'_> {
    fn vocab_size(&self) -> usize {
        self.plans[0].vocab_size
    }

    fn output_len(&self) -> usize {
        self.longest_output.unwrap_or(HORIZON).min(HORIZON)
    }

    fn history_len(&self) -> usize {
        self.prompt.len() + self.output_len()
    }

    /// The most different tokens that the history can have.
    fn distinct_count(&self) -> usize {
        let mut is_seen = vec![false; self.vocab_size()];
        let mut count = self.output_len();
        for &id in self.prompt {
            if let Some(is_seen @ false) = is_seen.get_mut(id as usize) {
                *is_seen = true;
                count += 1;
            }
        }
        count.min(self.vocab_size())
    }

    /// The parameter that says how many sequences run at once, and their number.
    fn samples(&self) -> (&'static str, usize) {
        samples_of(self.params)
    }
}

/// Returns the parameter that says how many of a request's sequences run at once, and their number.
fn samples_of(params: &SamplingParams) -> (&'static str, usize) {
    match (params.beams(), params.best_of) {
        (Some(width), _) => ("beam_width", width),
        (None, Some(count)) => ("best_of", count),
        (None, None) => ("n", params.filled().n),
    }
}

/// The costs of each of a request's settings, over all its samples.
#[derive(Debug)]
pub(crate) struct Estimate {
    /// Each setting is named by its parameter.
    by_setting: Vec<(&'static str, Cost)>,
    samples: (&'static str, usize),
    /// The part of the work that is kept free for the meter.
    metered_work: u64,
}

impl Estimate {
    pub(crate) fn of(workload: &Workload<'_>) -> Self {
        let (field, count) = workload.samples();
        let times = |each: usize, count: usize| (each as u64).saturating_mul(count as u64);
        let mut estimate =
            Self { by_setting: Vec::new(), samples: (field, count), metered_work: 0 };
        for (name, share) in shares::of(workload) {
            // The operator has chosen to pay for its mark on one row for each thread. What more samples add is put down
            // to their number, as the request has no say in the mark.
            let is_operators = workload.has_operators_mark && name.starts_with("watermark");
            let (name, count) =
                if is_operators { (field, count.saturating_sub(THREADS)) } else { (name, count) };
            let work = [
                times(share.row_work, count.div_ceil(THREADS)),
                times(share.sample_work, count),
                share.metered_work as u64,
            ];
            let bytes = [times(share.sample_bytes, count), share.request_bytes as u64];
            estimate.by_setting.push((name, Cost { work: sum(work), bytes: sum(bytes) }));
            estimate.metered_work += share.metered_work as u64;
        }
        estimate
    }

    pub(crate) fn total(&self) -> Cost {
        let costs = || self.by_setting.iter().map(|(_, cost)| cost);
        Cost {
            work: sum(costs().map(|cost| cost.work)),
            bytes: sum(costs().map(|cost| cost.bytes)),
        }
    }

    /// Refuses a request that is past `budget`, in the name of its costliest setting. Otherwise it returns the work that
    /// is left for the meter.
    pub(crate) fn check(&self, budget: Cost) -> Result<u64, ParamsError> {
        self.check_one(budget, |cost| cost.work, "units of work for a step")?;
        self.check_one(budget, |cost| cost.bytes, "bytes of memory")?;
        Ok(budget.work - (self.total().work - self.metered_work))
    }

    fn check_one(
        &self,
        budget: Cost,
        amount: fn(&Cost) -> u64,
        unit: &str,
    ) -> Result<(), ParamsError> {
        let (total, limit) = (amount(&self.total()), amount(&budget));
        let costliest = self.by_setting.iter().max_by_key(|(_, cost)| amount(cost));
        let Some((field, own)) = costliest.filter(|_| total > limit) else { return Ok(()) };
        let (samples_field, count) = self.samples;
        Err(ParamsError::invalid(
            field,
            format!(
                "costing {} of the request's {total} {unit}, with {samples_field} {count}",
                amount(own)
            ),
            format!("small enough for the request to take at most {limit}, this sampler's limit"),
        ))
    }
}

fn sum(amounts: impl IntoIterator<Item = u64>) -> u64 {
    amounts.into_iter().fold(0, u64::saturating_add)
}
