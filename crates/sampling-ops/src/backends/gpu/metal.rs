//! The kernel on Metal, queued on candle's own encoder.

use candle_core::op::BackpropOp;
use candle_core::{DType, MetalDevice, MetalStorage, Result, Storage, Tensor};
use candle_metal_kernels::metal::{ComputeCommandEncoder, ComputePipeline};
use objc2_metal::{MTLCompileOptions, MTLComputePipelineState, MTLSize};

use super::launch::LANES;
use super::{Failure, Kernel, Launch, Queued, source};
use crate::BLOCK;

/// The kernel, compiled for one card.
pub(super) struct Metal {
    summarise: ComputePipeline,
    finish: ComputePipeline,
}

impl Metal {
    pub(super) fn compile(device: &MetalDevice) -> std::result::Result<Self, Failure> {
        let compiled = source::read(source::METAL).and_then(|source| {
            let summarise = compile(device, &source, "summarise_rows")?;
            Ok(Self { summarise, finish: compile(device, &source, "finish_rows")? })
        });
        compiled.map_err(Failure::Lasting)
    }
}

/// The pipeline of the function `entry`, if the device can run it as the kernels assume.
pub fn compile(
    device: &MetalDevice,
    source: &str,
    entry: &str,
) -> std::result::Result<ComputePipeline, String> {
    let (options, device) = (MTLCompileOptions::new(), device.metal_device());
    #[expect(deprecated, reason = "its replacement needs macOS 15")]
    options.setFastMathEnabled(false);
    let pipeline = (device.new_library_with_source(source, Some(&options)))
        .and_then(|library| library.get_function(entry, None))
        .and_then(|function| device.new_compute_pipeline_state_with_function(&function))
        .map_err(|error| error.to_string())?;
    match (pipeline.max_total_threads_per_threadgroup(), pipeline.as_ref().threadExecutionWidth()) {
        (BLOCK.., LANES) => Ok(pipeline),
        (threads, lanes) => Err(format!(
            "it needs groups of {BLOCK} threads and a SIMD width of {LANES}, and the device gives it \
             {threads} and {lanes}"
        )),
    }
}

/// Queues `groups` groups, each with a thread for every token of a block.
pub fn dispatch(encoder: &ComputeCommandEncoder, groups: usize) {
    encoder.dispatch_thread_groups(size(groups, 1), size(BLOCK, 1));
}

fn size(width: usize, height: usize) -> MTLSize {
    MTLSize { width, height, depth: 1 }
}

impl Kernel for Metal {
    /// candle pools its buffers, so only the upload makes a new one.
    fn launch(&self, launch: Launch) -> Result<Queued> {
        let device = launch.device.as_metal_device()?;
        let buffer_of = |tensor: &Tensor| match &*tensor.storage_and_layout().0 {
            Storage::Metal(storage) => Ok(storage.buffer().clone()),
            _ => candle_core::bail!("the Metal kernel needs tensors on Metal"),
        };
        let (logits, drafts) =
            (buffer_of(&launch.tensors[0])?, buffer_of(&launch.tensors[launch.tensors.len() - 1])?);
        let words = device.new_buffer_with_data(&launch.words)?;
        let scratch = device.new_buffer(launch.scratch_len, DType::F32, "sampling scratch")?;
        let records = device.new_buffer(launch.records_len, DType::F32, "sampling records")?;
        let (dtype, length) = launch.kept.unwrap_or((DType::U32, 1));
        let kept = device.new_buffer(length, dtype, "sampling output")?;

        let commands = device.command_encoder()?;
        let encoder: &ComputeCommandEncoder = commands.as_ref();
        let start = |pipeline: &ComputePipeline| {
            encoder.set_compute_pipeline_state(pipeline);
            encoder.set_input_buffer(0, Some(&logits), 0);
            encoder.set_input_buffer(1, Some(&drafts), 0);
            encoder.set_input_buffer(2, Some(&words), 0);
            // candle places its barriers by which buffers are outputs, so this puts one between the launches.
            encoder.set_output_buffer(3, Some(&scratch), 0);
        };
        start(&self.summarise);
        encoder.set_input_buffer(4, Some(&words), launch.views.start * size_of::<u32>());
        encoder.dispatch_thread_groups(size(launch.views.len(), launch.chunks), size(LANES, 1));
        start(&self.finish);
        encoder.set_output_buffer(4, Some(&records), 0);
        encoder.set_output_buffer(5, Some(&kept), 0);
        dispatch(encoder, launch.groups);

        let tensor = |buffer, length: usize, dtype: DType| {
            let storage = Storage::Metal(MetalStorage::new(buffer, device.clone(), length, dtype));
            Tensor::from_storage(storage, length, BackpropOp::none(), false)
        };
        let records = tensor(records, launch.records_len, DType::F32);
        Ok(Queued {
            kept: launch.kept.map(|_| tensor(kept, length, dtype)),
            records: Box::new(move || records.to_vec1()),
        })
    }
}
