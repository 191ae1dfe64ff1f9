//! The arguments of a step's two launches, which every platform gets in the same form.
//!
//! The words are the number of jobs, of tokens and of a row's blocks,
//! where each job starts, and each token if the host knows it. Then come the jobs: each is its record's
//! place and length, its token's place, and its [program](super::encode). Last is where each
//! [view](super::view) is that the first launch must summarise.
//!
//! The scratch has each group's own maxima, and then the views' summaries.

use std::cmp::Reverse;
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use super::encode::views;
use super::view::{self, ADDRESS, DETAIL, DTYPE, Detail, END_ID, FIRST_ID, SUMMARY};
use crate::BLOCK;
use crate::logits::Site;
use crate::program::{Few, Token};

/// The threads of a group of the first launch.
pub(super) const LANES: usize = 32;
/// The tokens that such a group reads at a time: four octets for each lane.
const TILE: usize = LANES * 32;
/// The first launch has about this many groups at most: four times what the largest cards hold at once.
const MOST_CHUNKS: usize = 16_384;
/// And the second launch this many.
const MOST_GROUPS: usize = 1024;
/// A view can share the summary of one of this many before it, which is enough for one row's forks.
const RECENT_VIEWS: usize = 4;
/// No token, or no place for one.
const NONE: u32 = u32::MAX;
const JOB_STARTS: usize = 3;

/// What stays on the device.
#[derive(Clone, Copy)]
pub(super) enum Kept<'a> {
    Nothing,
    /// At least one.
    Tokens(&'a [Token]),
    /// Each job's row.
    Rows,
}

/// Every offset in `words` is inside a tensor, the scratch or an output. The kernels rely on it.
#[cfg_attr(not(any(feature = "cuda", feature = "metal")), allow(dead_code))]
pub(super) struct Launch {
    pub(super) device: Device,
    /// What the views read. A kernel that cannot read anywhere gets the logits, and then any drafts.
    pub(super) tensors: Few<Tensor>,
    /// Each view, and the tensor from the start of whose storage its address counts.
    addresses: Vec<(usize, usize)>,
    pub(super) words: Vec<u32>,
    /// The words that list the views to summarise. The first launch's grid is those × `chunks`.
    pub(super) views: Range<usize>,
    pub(super) chunks: usize,
    /// Of the second launch.
    pub(super) groups: usize,
    pub(super) scratch_len: usize,
    pub(super) records_len: usize,
    /// The dtype and the length of what stays on the device.
    pub(super) kept: Option<(DType, usize)>,
}

impl Launch {
    /// Turns the views' offsets into addresses.
    #[cfg(any(feature = "cuda", feature = "emulator"))]
    pub(super) fn locate(&mut self, start_of: impl Fn(&Tensor) -> Result<u64>) -> Result<()> {
        let starts: Few<u64> = self.tensors.iter().map(start_of).collect::<Result<_>>()?;
        for &(view, tensor) in &self.addresses {
            let address = &mut self.words[view + ADDRESS..][..2];
            let whole = starts[tensor] + (u64::from(address[1]) << 32 | u64::from(address[0]));
            address.copy_from_slice(&[whole as u32, (whole >> 32) as u32]);
        }
        Ok(())
    }
}

/// Makes a launch, one job after another.
pub(super) struct Builder {
    launch: Launch,
    /// The tokens that the rows of logits hold.
    tokens: Range<usize>,
    /// The place among the kept tokens of each job that is yet to come, last first.
    places: Vec<u32>,
    /// The views to summarise, and how many of the last of them read the latest job's row.
    summarised: Vec<u32>,
    of_latest_row: (usize, usize),
    widest: usize,
}

impl Builder {
    /// For `jobs` jobs, which is at least 1.
    pub(super) fn new(device: &Device, tokens: Range<usize>, jobs: usize, kept: Kept<'_>) -> Self {
        let (mut words, mut places) = (vec![0; JOB_STARTS + jobs], vec![NONE; jobs]);
        words.reserve(64 * jobs);
        let batch = if let Kept::Tokens(batch) = kept { batch } else { &[] };
        for (place, token) in (0..).zip(batch) {
            words.push(match *token {
                Token::Known(token) => token,
                Token::OfJob(job) => {
                    places[jobs - 1 - job] = place;
                    NONE
                }
            });
        }
        let (groups, blocks) = (jobs.min(MOST_GROUPS), tokens.end.div_ceil(BLOCK));
        words[..JOB_STARTS].copy_from_slice(&[jobs, batch.len(), blocks].map(|word| word as u32));
        let launch = Launch {
            device: device.clone(),
            tensors: Few::new(),
            addresses: Vec::new(),
            words,
            views: 0..0,
            chunks: 0,
            groups,
            scratch_len: groups * blocks,
            records_len: 0,
            kept: match kept {
                Kept::Nothing => None,
                Kept::Tokens(_) => Some((DType::U32, batch.len())),
                Kept::Rows => Some((DType::F32, jobs * tokens.end)),
            },
        };
        Self {
            launch,
            widest: tokens.end,
            tokens,
            places,
            summarised: Vec::new(),
            of_latest_row: (0, 0),
        }
    }

    /// Adds a job that reads the row with this number and site, and perhaps a draft's row of some length.
    pub(super) fn add(
        &mut self,
        (row, site): (usize, &Site),
        draft: Option<(&Site, usize)>,
        record_len: usize,
        encode: impl FnOnce(&mut Vec<u32>),
    ) {
        let Launch { words, records_len, .. } = &mut self.launch;
        let number = words[0] as usize - self.places.len();
        words[JOB_STARTS + number] = words.len() as u32;
        words.extend([*records_len as u32, record_len as u32, self.places.pop().unwrap_or(NONE)]);
        *records_len += record_len;
        let start = words.len();
        encode(words);

        // The view that needs most goes first, so that the others can share its summary.
        let mut own: smallvec::SmallVec<[usize; 6]> = views(words, start).collect();
        own.sort_by_key(|&view| Reverse(words[view + DETAIL]));
        let has_draft = words[own[0] + DETAIL] == Detail::Sums as u32;
        if self.of_latest_row.0 != row {
            self.of_latest_row = (row, 0);
        }
        for &view in &own[usize::from(has_draft)..] {
            self.view_logits(view, site);
        }
        if let Some((site, length)) = draft.filter(|_| has_draft) {
            self.point(own[0], site, 0..length);
            self.summarise(own[0]);
            (self.of_latest_row.1, self.widest) = (0, self.widest.max(length));
        }
    }

    fn view_logits(&mut self, view: usize, site: &Site) {
        self.point(view, site, self.tokens.clone());
        let words = &mut self.launch.words;
        let mut recent = self.summarised.iter().rev().take(self.of_latest_row.1.min(RECENT_VIEWS));
        match recent.find(|&&other| view::covers(&words[other as usize..], &words[view..])) {
            Some(&other) => words[view + SUMMARY] = words[other as usize + SUMMARY],
            None => {
                self.summarise(view);
                self.of_latest_row.1 += 1;
            }
        }
    }

    fn point(&mut self, view: usize, site: &Site, tokens: Range<usize>) {
        let Launch { tensors, addresses, words, .. } = &mut self.launch;
        if let Some(tensor) = &site.tensor {
            let mut recent = tensors.iter().enumerate().rev().take(2);
            let known = recent.find(|(_, other)| other.id() == tensor.id()).map(|(index, _)| index);
            addresses.push((view, known.unwrap_or(tensors.len())));
            tensors.extend(known.is_none().then(|| tensor.clone()));
        }
        let view = &mut words[view..];
        view[ADDRESS..][..2].copy_from_slice(&[site.bytes as u32, (site.bytes >> 32) as u32]);
        // As in `kernel/source.h`. The dtype has been checked, so there is no other.
        view[DTYPE] =
            [DType::F32, DType::BF16].iter().take_while(|&&other| other != site.dtype).count()
                as u32;
        (view[FIRST_ID], view[END_ID]) = (tokens.start as u32, tokens.end as u32);
    }

    fn summarise(&mut self, place: usize) {
        let Launch { words, scratch_len, .. } = &mut self.launch;
        let view = &mut words[place..];
        view[SUMMARY] = *scratch_len as u32;
        *scratch_len += view::notes_per_block(view) * (view[END_ID] as usize).div_ceil(BLOCK);
        self.summarised.push(place as u32);
    }

    pub(super) fn finish(self) -> Result<Launch> {
        let mut launch = self.launch;
        launch.views = launch.words.len()..launch.words.len() + self.summarised.len();
        launch.words.extend(self.summarised);
        launch.chunks = self.widest.div_ceil(TILE).min(MOST_CHUNKS.div_ceil(launch.views.len()));
        let longest = launch.words.len().max(launch.records_len).max(launch.scratch_len);
        if u32::try_from(longest).is_err() {
            candle_core::bail!(
                "the batch needs a buffer of {longest} words, but a GPU launch can have at most {NONE}"
            );
        }
        Ok(launch)
    }
}
