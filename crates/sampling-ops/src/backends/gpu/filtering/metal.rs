//! The filters' launches on Metal, queued on candle's own encoder.

use candle_core::{DType, MetalDevice, Result};
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline};

use super::super::Failure;
use super::super::metal::{self, Bindings, OWN, Pipelines, buffer_of, new_output, size};
use super::super::source::{self, Build};
use super::{FilterLaunch, FilterLauncher};
use crate::BLOCK;
use crate::program::filter::Outputs;

/// The filters' build of the kernel, compiled for one card.
pub(super) struct MetalFilters {
    pipelines: Pipelines,
    /// The third launch's pipeline, which writes the rows.
    write: ComputePipeline,
}

impl MetalFilters {
    pub(super) fn compile(device: &MetalDevice) -> std::result::Result<Self, Failure> {
        let source = source::read(source::METAL, Build::Filters).map_err(Failure::Lasting)?;
        let write = metal::compile(device, &source, "write_rows").map_err(Failure::Lasting)?;
        Ok(Self { pipelines: Pipelines::compile(device, &source)?, write })
    }
}

impl FilterLauncher for MetalFilters {
    fn launch_filter(&self, filter: FilterLaunch) -> Result<Outputs> {
        let FilterLaunch { mut launch, floats_len, ids_len, handovers, tiles } = filter;
        metal::locate(&mut launch)?;
        let device = launch.device.as_metal_device()?;
        let words = device.new_buffer_with_data(&launch.words)?;
        let scratch = device.new_buffer(launch.scratch_len, DType::F32, "sampling scratch")?;
        let output =
            |dtype, length| (length > 0).then(|| new_output(device, dtype, length)).transpose();
        let outputs =
            Outputs { floats: output(DType::F32, floats_len)?, ids: output(DType::U32, ids_len)? };
        // Metal wants a buffer for every argument, so the scratch stands in for an output that the call lacks.
        let floats = outputs.floats.as_ref().map_or(Ok((*scratch).clone()), buffer_of)?;
        let ids = outputs.ids.as_ref().map_or(Ok((*scratch).clone()), buffer_of)?;

        let bindings = Bindings::new(&launch, &words, &scratch)?;
        let commands = device.command_encoder()?;
        let encoder: &ComputeCommandEncoder = commands.as_ref();
        self.pipelines.encode(encoder, &launch, &bindings, [(&floats, 0), (&ids, 0)]);
        if !handovers.is_empty() {
            bindings.bind(encoder, &self.write);
            bindings.bind_words_from(encoder, handovers.start);
            encoder.set_output_buffer(OWN[1], Some(&floats), 0);
            encoder.dispatch_thread_groups(size(handovers.len(), tiles), size(BLOCK, 1));
        }
        Ok(outputs)
    }
}
