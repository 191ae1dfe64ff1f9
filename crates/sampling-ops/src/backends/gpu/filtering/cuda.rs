//! The filters' launches on CUDA, queued on the stream of the logits' own device.
#![allow(unsafe_code)]

use candle_core::cuda::cudarc::driver::{CudaFunction, CudaSlice, PushKernelArg};
use candle_core::cuda::{CudaDType, WrapErr};
use candle_core::{CudaDevice, Device, Result, Tensor};

use super::super::Failure;
use super::super::cuda::{Parcel, first_grid, grid_of, into_tensor, load_module, mark_reads};
use super::super::source::Build;
use super::{FilterLaunch, FilterLauncher};
use crate::device::{cuda_address, is_capturing};
use crate::program::filter::Outputs;

/// The filters' build of the kernel, loaded on one card.
pub(super) struct CudaFilters {
    summarise: CudaFunction,
    finish: CudaFunction,
    write: CudaFunction,
    /// The function that takes the place of the upload in a graph.
    put_words: CudaFunction,
}

impl CudaFilters {
    /// Compiles the filters' build and loads it on the card with this ordinal.
    pub(super) fn load(ordinal: usize) -> std::result::Result<Self, Failure> {
        let (_, module) = load_module(ordinal, Build::Filters)?;
        Ok(Self {
            summarise: module.load_function("summarise_rows")?,
            finish: module.load_function("finish_rows")?,
            write: module.load_function("write_rows")?,
            put_words: module.load_function("put_words")?,
        })
    }

    /// Puts a launch's words on the card. During a graph's capture they go as kernel arguments, of
    /// which the graph keeps its own copy.
    fn upload(&self, words: &[u32], device: &Device) -> Result<CudaSlice<u32>> {
        let stream = device.as_cuda_device()?.cuda_stream();
        if !is_capturing(device)? {
            return stream.clone_htod(words).w();
        }
        // SAFETY: the memory starts uninitialised, but the launches below write every word.
        let mut on_card = unsafe { stream.alloc::<u32>(words.len()) }.w()?;
        for (number, words) in words.chunks(Parcel::MOST_WORDS).enumerate() {
            let parcel = Parcel::new(words);
            let mut target = on_card.slice_mut(number * Parcel::MOST_WORDS..);
            let mut put = stream.launch_builder(&self.put_words);
            put.arg(&parcel).arg(&mut target);
            // SAFETY: the arguments are those that `platform/cuda_entry.h` declares, and `target` has
            // room for the parcel's `count` words.
            unsafe { put.launch(grid_of(1)) }.w()?;
        }
        Ok(on_card)
    }
}

impl FilterLauncher for CudaFilters {
    fn launch_filter(&self, filter: FilterLaunch) -> Result<Outputs> {
        let FilterLaunch { mut launch, floats_len, ids_len, handovers, tiles } = filter;
        launch.locate(cuda_address)?;
        let device = launch.device.as_cuda_device()?;
        let stream = device.cuda_stream();
        let words = self.upload(&launch.words, &launch.device)?;
        // SAFETY: the memory starts uninitialised. The kernel writes every word of the scratch before
        // it reads it, and all of both outputs. An output that the call lacks gets one word, which is
        // never touched, because a card cannot allocate none.
        let (mut scratch, mut floats, mut ids) = unsafe {
            (
                device.alloc::<f32>(launch.scratch_len)?,
                device.alloc::<f32>(floats_len.max(1))?,
                device.alloc::<u32>(ids_len.max(1))?,
            )
        };

        // SAFETY: each launch has the arguments that `platform/cuda_entry.h` declares, and a
        // `FilterLaunch` keeps its offsets inside them. The buffers and the tensors are freed in the
        // stream's order, and so after the kernels have run.
        unsafe {
            let views = words.slice(launch.views.clone());
            let mut first = stream.launch_builder(&self.summarise);
            first.arg(&words).arg(&mut scratch).arg(&views).launch(first_grid(&launch)).w()?;

            let mut second = stream.launch_builder(&self.finish);
            second.arg(&words).arg(&mut scratch).arg(&mut floats).arg(&mut ids);
            second.launch(grid_of(launch.groups)).w()?;

            if !handovers.is_empty() {
                let mut grid = grid_of(handovers.len());
                grid.grid_dim.1 = tiles as u32;
                let handovers = words.slice(handovers);
                let mut third = stream.launch_builder(&self.write);
                third
                    .arg(&words)
                    .arg(&scratch)
                    .arg(&handovers)
                    .arg(&mut floats)
                    .launch(grid)
                    .w()?;
            }
        }
        mark_reads(&launch)?;
        Ok(Outputs {
            floats: output(floats, floats_len, device),
            ids: output(ids, ids_len, device),
        })
    }
}

/// Returns an output as a tensor, or `None` if its `length` is 0.
fn output<T: CudaDType>(
    values: CudaSlice<T>,
    length: usize,
    device: &CudaDevice,
) -> Option<Tensor> {
    (length > 0).then(|| into_tensor(values, device))
}
