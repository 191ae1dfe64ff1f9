//! Whisper's rules for where timestamps stand in a transcript.

use sampling_params::SamplingParams;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timestamps {
    /// Every id above it is a timestamp.
    no_timestamps: u32,
    /// Every id below it is text.
    stop_token: u32,
    latest_first: usize,
}

impl Timestamps {
    pub(crate) fn new(params: &SamplingParams) -> Option<Self> {
        Some(Self {
            no_timestamps: params
                .no_timestamps_token_id
                .filter(|_| params.return_timestamps == Some(true))?,
            stop_token: *params.stop_token_ids.as_ref()?.first()?,
            latest_first: params.filled().max_initial_timestamp_index,
        })
    }

    /// Removes the survivors that cannot follow `output`. Their ids ascend.
    pub(crate) fn apply(self, output: &[u32], ids: &[u32], logits: &mut [f32]) {
        let first = self.no_timestamps as usize + 1;
        let is_timestamp = |id: u32| id > self.no_timestamps;
        let place = |id: usize| ids.partition_point(|&other| (other as usize) < id);
        let mut ban = |from: usize, to: usize| {
            logits[place(from)..place(to.max(from))].fill(f32::NEG_INFINITY)
        };

        ban(first - 1, first);
        let is_closing =
            matches!(*output, [.., before, last] if !is_timestamp(before) && is_timestamp(last));
        match output.last() {
            None => {
                ban(0, first);
                ban(first.saturating_add(self.latest_first).saturating_add(1), usize::MAX);
            }
            Some(_) if is_closing => ban(0, self.stop_token as usize),
            Some(&last) if is_timestamp(last) => ban(first, usize::MAX),
            Some(_) => {}
        }
        if let Some(&latest) = output.iter().rfind(|&&id| is_timestamp(id)) {
            ban(first, latest as usize + usize::from(!is_closing));
        }

        let (others, timestamps) = logits.split_at_mut(place(first));
        let best_other = f64::from(others.iter().copied().fold(f32::MIN, f32::max));
        if timestamps.iter().map(|&logit| (f64::from(logit) - best_other).exp()).sum::<f64>() > 1.0
        {
            others.fill(f32::NEG_INFINITY);
        }
    }
}
