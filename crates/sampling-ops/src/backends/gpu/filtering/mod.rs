//! The filters on the GPU kernel, which take one upload, at most three launches and no read-back.
//!
//! The first two launches are those of a step, from a [build](super::source) that has the filters'
//! ops. An output that is a whole row takes a third, because one group of threads would write it
//! far more slowly than the whole card does.
//!
//! Nothing waits for a filter, so it cannot borrow a step's workspace. Like any candle op, it takes
//! its memory from the device's own allocator, which frees it in the order of the queue.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "metal")]
mod metal;
mod probe;

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use candle_core::{Device, Result};

use super::Failure;
use super::cache::{self, Cards};
use super::encode::Blank;
use super::encode::filter::{MOST_CHANGES, encode_filter};
use super::launch::{Builder, Kept, Launch, MOST_BOUND_TENSORS};
use crate::Fallback;
use crate::logits::Site;
use crate::program::Token;
use crate::program::filter::{FilterCall, FilterKernel, Output, Outputs, Table};

/// The number of tokens that a group of the third launch writes. `kernel/write.h` has the same number.
const WRITTEN_TILE: usize = 2048;

/// The most ops that a row's program may have. The kernel keeps a list of the changes to a row, which
/// must never be full, and an op adds at most one. Four places are set aside: two for the further changes
/// that guidance makes, one for removing the row's NaNs, and one that stays empty.
const MOST_OPS: usize = MOST_CHANGES - 4;

/// The most ops that one filter adds to a program. Whisper's rules are the filter that has two.
const MOST_OPS_OF_A_FILTER: usize = 2;

/// All that a platform needs to run one call of the filters.
#[cfg_attr(not(any(feature = "cuda", feature = "metal", feature = "emulator")), allow(dead_code))]
pub(super) struct FilterLaunch {
    /// The first two launches, as a step describes them. A step's two outputs are its records for the host
    /// and the tokens that it keeps on the device. A filter binds its own two outputs in their places.
    pub(super) launch: Launch,
    /// The length of the output of floats: logits, probabilities or logprobs.
    pub(super) floats_len: usize,
    /// The length of the output of ids: drawn tokens, or the tokens of the first ranks.
    pub(super) ids_len: usize,
    /// A range of `launch.words` with one word for each row. That word is the index of the arguments of the
    /// row's HandOver op, which tell the third launch what to write. An empty range means no third launch.
    pub(super) handovers: Range<usize>,
    /// The number of tiles in a row. The third launch's grid is `handovers.len()` × `tiles`.
    pub(super) tiles: usize,
}

/// The filters' build of the kernel, compiled for one card.
pub(super) trait FilterLauncher: Send + Sync {
    /// Queues a call's launches, and does not wait for them.
    fn launch_filter(&self, filter: FilterLaunch) -> Result<Outputs>;
}

/// A card's kernel, as one that runs filters.
pub(crate) struct GpuFilters(Arc<dyn FilterLauncher>);

static CARDS: LazyLock<Cards<dyn FilterLauncher>> = LazyLock::new(Cards::default);

impl GpuFilters {
    /// Returns the kernel of a device. At its first use the kernel is compiled, and must agree with
    /// `reference` on some trial rows.
    pub(crate) fn of(
        device: &Device,
        reference: &dyn FilterKernel,
    ) -> std::result::Result<Self, Fallback> {
        let probe = |launcher: &Arc<dyn FilterLauncher>| {
            probe::probe(&Self(launcher.clone()), device, reference)
        };
        let launcher = CARDS.kernel(device.location(), || compile(device), probe);
        launcher.map(Self).map_err(|reason| Fallback { device: device.location(), reason })
    }

    /// Whether [`of`](Self::of) can answer for this device without running anything on it.
    pub(crate) fn is_settled(device: &Device) -> bool {
        CARDS.is_settled(device.location())
    }
}

/// Compiles the filters' build for the device's platform, if that platform's feature is on.
fn compile(device: &Device) -> std::result::Result<Arc<dyn FilterLauncher>, Failure> {
    match device.location() {
        #[cfg(feature = "cuda")]
        candle_core::DeviceLocation::Cuda { gpu_id } => {
            Ok(Arc::new(cuda::CudaFilters::load(gpu_id)?))
        }
        #[cfg(feature = "metal")]
        candle_core::DeviceLocation::Metal { .. } => {
            Ok(Arc::new(metal::MetalFilters::compile(device.as_metal_device()?)?))
        }
        _ => Err(cache::missing_feature()),
    }
}

impl FilterKernel for GpuFilters {
    /// Each round needs a sum over the whole row before the next can start. One group of threads would
    /// take longer over that than the plain ops, which have the whole card.
    fn plays_rounds(&self) -> bool {
        false
    }

    fn has_room(&self, call: &FilterCall<'_>, adds_table: bool) -> bool {
        // The logits take one of the bound tensors.
        let tensors = 1 + call.tables.len() + usize::from(adds_table);
        tensors <= MOST_BOUND_TENSORS
            && call.programs.iter().all(|program| program.len() + MOST_OPS_OF_A_FILTER <= MOST_OPS)
    }

    fn filter(&self, call: &FilterCall<'_>, output: Output<'_>) -> Result<Outputs> {
        let (rows, vocab_size) = call.logits.dims2()?;
        let drawn: Vec<Token> = match output {
            Output::Token(_) => (0..rows).map(Token::OfJob).collect(),
            _ => Vec::new(),
        };
        let kept = if drawn.is_empty() { Kept::Nothing } else { Kept::Tokens(&drawn, None) };
        let mut builder = Builder::new(call.logits.device(), 0..vocab_size, rows, kept);
        let site_of = |table: Table| Site::inside(&call.tables[table.tensor], table.start);

        let mut handovers = Vec::new();
        for (row, program) in call.programs.iter().enumerate() {
            let encoded = encode_filter(program, output, row, vocab_size, builder.start_job(0));
            handovers.extend(encoded.handover.map(|place| place as u32));
            for blank in encoded.blanks {
                match blank {
                    Blank::OwnView(place) => {
                        let site = Site::inside(&call.logits, call.start_of_row(row));
                        builder.view_apart(place, &site, vocab_size);
                    }
                    Blank::TableView(place, table) => {
                        builder.view_apart(place, &site_of(table), vocab_size)
                    }
                    Blank::Table(place, table) => builder.address(place, &site_of(table)),
                    Blank::Scratch(place, length) => builder.reserve_scratch(place, length),
                    Blank::SecondView(_) | Blank::DraftView(_) => {
                        unreachable!("only a step has such rows")
                    }
                }
            }
        }

        let mut launch = builder.finish()?;
        let handovers_start = launch.words.len();
        launch.words.extend(handovers);
        let (floats_per_row, ids_per_row) = output.lengths(vocab_size);
        self.0.launch_filter(FilterLaunch {
            handovers: handovers_start..launch.words.len(),
            launch,
            floats_len: rows * floats_per_row,
            ids_len: rows * ids_per_row,
            tiles: vocab_size.div_ceil(WRITTEN_TILE),
        })
    }
}
