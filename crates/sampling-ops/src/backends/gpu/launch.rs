//! The arguments of a step's two launches, which every platform gets in the same form.
//!
//! One buffer of u32 *words* goes to the device for a step. `kernel/program.h` reads it, in this order:
//!
//! | words | hold |
//! |---|---|
//! | 3 | the number of jobs, of tokens to keep on the device, and of words of scratch for each group |
//! | 1 for each job, and 1 more | the place in the words where each job starts, and where the last one ends |
//! | 1 for each kept token | the token if the host knows it, or else `NONE` |
//! | each job in turn | its record's place and length, its token's place among the kept tokens, and its [program](super::encode) |
//! | 1 for each summary | the place of a [view](super::view) that the first launch must summarise |
//!
//! The *scratch* is a buffer of floats that never leaves the device. It starts with room for one
//! row's notes and a search's log for each group of the second launch, and the views' summaries follow.
//!
//! The *records* are the floats that are read back, with one record for each job.

use std::cmp::Reverse;
use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use smallvec::SmallVec;

use super::encode::{Blank, Blanks};
use super::view::{self, DETAIL, DTYPE, END_ID, FIRST_ID, SUMMARY};
use crate::BLOCK;
use crate::logits::Site;
use crate::program::{Few, Token};

/// The number of threads in a group of the first launch, which is one warp.
pub(super) const LANES: usize = 32;
/// The number of tokens that a group of the first launch reads at a time. Each lane reads four
/// octets, of eight tokens each.
const TILE: usize = LANES * 32;
/// Roughly the most groups that the first launch has. It is four times what the largest cards hold
/// at once.
const MOST_CHUNKS: usize = 16_384;
/// The most groups that the second launch has. It is more than the largest cards hold at once. With
/// more jobs than this, a group runs several in turn.
const MOST_GROUPS: usize = 512;
/// The length of each thread's column in the log of a search. `kernel/bins.h` has the same number.
const LOGGED_VISITS: usize = 32;
/// How many of the latest summaries a view is compared with, to find one that it can share. This
/// many are enough for the forks of one row.
const RECENT_VIEWS: usize = 4;
/// The word for a token that the host does not know, and for the place of a token that is not kept.
const NONE: u32 = u32::MAX;
/// The most tensors that a launch can read on a kernel that does not read anywhere. A step reads three:
/// its logits, its drafts and its separate second rows. A filter reads its logits and its tables.
pub(super) const MOST_BOUND_TENSORS: usize = 10;
/// The place in the words of the number of jobs.
const JOB_COUNT: usize = 0;
/// The place in the words of the table that says where each job starts.
const JOB_STARTS: usize = 3;
/// How many words are reserved for each job. The buffer grows if the programs are longer.
const RESERVED_WORDS_PER_JOB: usize = 64;

/// The output of a launch that stays on the device as a tensor.
#[derive(Clone, Copy)]
pub(super) enum Kept<'a> {
    /// Only the records are wanted.
    Nothing,
    /// The batch's tokens, as u32. The slice is not empty. They go into the tensor if there is one, which
    /// must be contiguous, on the launch's device, and exactly as long.
    Tokens(&'a [Token], Option<&'a Tensor>),
    /// Each job's processed row, as f32.
    Rows,
}

/// All that a platform needs to run one step.
///
/// Every offset in `words` is inside a tensor, the scratch or an output. The kernels check no
/// bounds, so their memory safety relies on this.
#[cfg_attr(not(any(feature = "cuda", feature = "metal")), allow(dead_code))]
pub(super) struct Launch {
    pub(super) device: Device,
    /// The tensors that the views and the tables are in.
    pub(super) tensors: Few<Tensor>,
    /// The addresses that are still offsets into a tensor's storage.
    addresses: Vec<RelativeAddress>,
    pub(super) words: Vec<u32>,
    /// The part of `words` that lists the views to summarise.
    pub(super) views: Range<usize>,
    /// How many groups of the first launch share each view. That launch's grid is `views.len()` ×
    /// `chunks`.
    pub(super) chunks: usize,
    /// The number of groups in the second launch.
    pub(super) groups: usize,
    /// The length of the scratch, in floats.
    pub(super) scratch_len: usize,
    /// The length of all the records together, in floats.
    pub(super) records_len: usize,
    /// The dtype and the length of the output that stays on the device, if there is one.
    pub(super) kept: Option<(DType, usize)>,
    /// The caller's tensor for that output. Without one, the platform makes a tensor.
    pub(super) target: Option<Tensor>,
}

/// The rows that one job reads.
pub(super) struct JobRows<'a> {
    /// The number of the job's own row among the logits.
    pub(super) number: usize,
    pub(super) own: &'a Site,
    pub(super) second: Option<&'a Site>,
    /// The site and the length of a draft's probabilities.
    pub(super) draft: Option<(&'a Site, usize)>,
}

/// The address of a view or a table, which counts from the start of a tensor's storage.
#[cfg_attr(not(any(feature = "cuda", feature = "metal", feature = "emulator")), allow(dead_code))]
struct RelativeAddress {
    /// The address's place in [`Launch::words`].
    place: usize,
    /// The tensor's index in [`Launch::tensors`].
    tensor: usize,
}

impl Launch {
    /// Turns the offsets of the views and the tables into the platform's addresses. `start_of` is
    /// called for each tensor in turn, and gives the address of its storage. Call this method only
    /// once for a launch.
    #[cfg(any(feature = "cuda", feature = "metal", feature = "emulator"))]
    pub(super) fn locate(&mut self, start_of: impl FnMut(&Tensor) -> Result<u64>) -> Result<()> {
        let starts: Few<u64> = self.tensors.iter().map(start_of).collect::<Result<_>>()?;
        for relative in &self.addresses {
            let view = &mut self.words[relative.place..];
            let offset = view::address(view);
            view::set_address(view, starts[relative.tensor] + offset);
        }
        Ok(())
    }
}

/// Builds a [`Launch`], one job after another.
pub(super) struct Builder {
    launch: Launch,
    /// The ids of the tokens that each row of logits holds.
    tokens: Range<usize>,
    /// For each job that has yet to be added, the place of its token among the kept tokens, or
    /// `NONE`. The list is in reverse, so that each job pops its own.
    places: Vec<u32>,
    /// The places in the words of the views that get a summary of their own.
    summarised: Vec<u32>,
    /// The row of logits that the latest job reads.
    latest_row: usize,
    /// How many of the last entries of `summarised` are views of `latest_row`. Only those can share
    /// their summaries with a new view of that row.
    summaries_of_latest_row: usize,
    /// The length of the longest row so far. A draft's row can be longer than the logits' rows.
    widest: usize,
}

impl Builder {
    /// Starts a launch of exactly `jobs` jobs, on rows that hold `tokens`. `jobs` must be at least 1.
    pub(super) fn new(device: &Device, tokens: Range<usize>, jobs: usize, kept: Kept<'_>) -> Self {
        let mut words = vec![0; JOB_STARTS + jobs + 1];
        words.reserve(RESERVED_WORDS_PER_JOB * jobs);
        let mut places = vec![NONE; jobs];
        let (batch, target) = match kept {
            Kept::Tokens(batch, target) => (batch, target.cloned()),
            _ => (&[][..], None),
        };
        for (place, token) in (0..).zip(batch) {
            match *token {
                Token::Known(token) => words.push(token),
                Token::OfJob(job) => {
                    words.push(NONE);
                    places[jobs - 1 - job] = place;
                }
            }
        }
        let groups = jobs.min(MOST_GROUPS);
        let group_scratch = tokens.end.div_ceil(BLOCK) * view::NOTE_KINDS + LOGGED_VISITS * BLOCK;
        let header = [jobs, batch.len(), group_scratch];
        words[..JOB_STARTS].copy_from_slice(&header.map(|word| word as u32));
        let launch = Launch {
            device: device.clone(),
            tensors: Few::new(),
            addresses: Vec::new(),
            words,
            views: 0..0,
            chunks: 0,
            groups,
            scratch_len: groups * group_scratch,
            records_len: 0,
            kept: match kept {
                Kept::Nothing => None,
                Kept::Tokens(..) => Some((DType::U32, batch.len())),
                Kept::Rows => Some((DType::F32, jobs * tokens.end)),
            },
            target,
        };
        Self {
            launch,
            widest: tokens.end,
            tokens,
            places,
            summarised: Vec::new(),
            latest_row: 0,
            summaries_of_latest_row: 0,
        }
    }

    /// Adds the next job, which reads `rows`. `encode` appends the job's program to the words.
    pub(super) fn add(
        &mut self,
        rows: JobRows<'_>,
        record_len: usize,
        encode: impl FnOnce(&mut Vec<u32>) -> Blanks,
    ) {
        let blanks = encode(self.start_job(record_len));
        if self.latest_row != rows.number {
            self.latest_row = rows.number;
            self.summaries_of_latest_row = 0;
        }

        // The view that needs the most detail goes first, so that the others can share its summary.
        let own_view =
            |blank: &Blank| if let Blank::OwnView(view) = *blank { Some(view) } else { None };
        let mut own_views: SmallVec<[usize; 4]> = blanks.iter().filter_map(own_view).collect();
        own_views.sort_by_key(|&view| Reverse(self.launch.words[view + DETAIL]));
        for view in own_views {
            self.view_logits(view, rows.own);
        }
        for blank in blanks {
            match (blank, rows.second, rows.draft) {
                (Blank::OwnView(_), ..) => {}
                (Blank::SecondView(view), Some(site), _) => {
                    self.view_apart(view, site, self.tokens.end)
                }
                (Blank::DraftView(view), _, Some((site, length))) => {
                    self.view_apart(view, site, length)
                }
                (Blank::Scratch(place, length), ..) => self.reserve_scratch(place, length),
                _ => unreachable!("a job has every row that its program reads"),
            }
        }
    }

    /// Starts the next job, and returns the words, to which the caller must append its program. A
    /// `record_len` of 0 marks the job as a filter's.
    pub(super) fn start_job(&mut self, record_len: usize) -> &mut Vec<u32> {
        let Launch { words, records_len, .. } = &mut self.launch;
        let number = words[JOB_COUNT] as usize - self.places.len();
        words[JOB_STARTS + number] = words.len() as u32;
        let token_place = self.places.pop().unwrap_or(NONE);
        words.extend([*records_len as u32, record_len as u32, token_place]);
        *records_len += record_len;
        words
    }

    /// Points the view at `words[view]` to a row of logits. The view shares a recent summary of that
    /// row if one has all that it needs, and otherwise gets its own.
    fn view_logits(&mut self, view: usize, site: &Site) {
        self.point(view, site, self.tokens.clone());
        let words = &mut self.launch.words;
        let shareable = self.summaries_of_latest_row.min(RECENT_VIEWS);
        let mut recent = self.summarised.iter().rev().take(shareable);
        match recent.find(|&&other| view::covers(&words[other as usize..], &words[view..])) {
            Some(&other) => words[view + SUMMARY] = words[other as usize + SUMMARY],
            None => {
                self.summarise(view);
                self.summaries_of_latest_row += 1;
            }
        }
    }

    /// Points the view at `words[view]` to a row of this length, and gives it a summary that it shares
    /// with no other view.
    pub(super) fn view_apart(&mut self, view: usize, site: &Site, length: usize) {
        self.point(view, site, 0..length);
        self.summarise(view);
        // The last summary is now this view's, so no earlier one counts as recent.
        self.summaries_of_latest_row = 0;
        self.widest = self.widest.max(length);
    }

    /// Writes the address, the dtype and the token ids of a row into the view at `words[place]`.
    fn point(&mut self, place: usize, site: &Site, tokens: Range<usize>) {
        self.address(place, site);
        let view = &mut self.launch.words[place..];
        view[FIRST_ID] = tokens.start as u32;
        view[END_ID] = tokens.end as u32;
    }

    /// Writes the address and the dtype of `site` into the view or the table at `words[place]`.
    pub(super) fn address(&mut self, place: usize, site: &Site) {
        if let Some(tensor) = &site.tensor {
            let tensor = self.index_of(tensor);
            self.launch.addresses.push(RelativeAddress { place, tensor });
        }
        let view = &mut self.launch.words[place..];
        view::set_address(view, site.bytes);
        view[DTYPE] = view::dtype_code(site.dtype);
    }

    /// Reserves `length` words of the scratch, and writes where they start into `words[place]`.
    pub(super) fn reserve_scratch(&mut self, place: usize, length: usize) {
        self.launch.words[place] = self.launch.scratch_len as u32;
        self.launch.scratch_len += length;
    }

    /// Returns the index of `tensor` in the launch's tensors, and adds it unless it is among the
    /// latest few. Listing a tensor twice does no harm, and searching them all would take quadratic time.
    fn index_of(&mut self, tensor: &Tensor) -> usize {
        let tensors = &mut self.launch.tensors;
        for (index, other) in tensors.iter().enumerate().rev().take(MOST_BOUND_TENSORS) {
            if other.id() == tensor.id() {
                return index;
            }
        }
        tensors.push(tensor.clone());
        tensors.len() - 1
    }

    /// Reserves scratch for the summary of the view at `words[place]`, and lists the view for the
    /// first launch.
    fn summarise(&mut self, place: usize) {
        let view = &self.launch.words[place..];
        let length = view::notes_per_block(view) * (view[END_ID] as usize).div_ceil(BLOCK);
        self.reserve_scratch(place + SUMMARY, length);
        self.summarised.push(place as u32);
    }

    /// Completes the launch, once every job has been added. It fails if a buffer is too long for
    /// the kernel's u32 offsets.
    pub(super) fn finish(self) -> Result<Launch> {
        let mut launch = self.launch;
        let jobs = launch.words[JOB_COUNT] as usize;
        launch.words[JOB_STARTS + jobs] = launch.words.len() as u32;
        launch.views = launch.words.len()..launch.words.len() + self.summarised.len();
        launch.words.extend(self.summarised);
        let tiles = self.widest.div_ceil(TILE);
        launch.chunks = tiles.min(MOST_CHUNKS.div_ceil(launch.views.len()));
        let longest = launch.words.len().max(launch.records_len).max(launch.scratch_len);
        if u32::try_from(longest).is_err() {
            candle_core::bail!(
                "the batch needs a buffer of {longest} words, but a GPU launch can have at most {NONE}"
            );
        }
        Ok(launch)
    }
}
