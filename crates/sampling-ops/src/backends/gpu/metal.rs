//! The kernel on Metal, queued on candle's own encoder.
//!
//! [`super::launch`] explains a step's buffers: the words of the jobs' programs, the records of their outcomes, and
//! what is kept on the device. [`super::view`] explains the views of the rows that the first launch reads.

use std::sync::{Arc, LazyLock};

use candle_core::op::BackpropOp;
use candle_core::{Device, MetalDevice, MetalStorage, Result, Storage, Tensor};
use candle_metal_kernels::metal::{Buffer, ComputeCommandEncoder, ComputePipeline};
use objc2_metal::{MTLCompileOptions, MTLComputePipelineState, MTLSize};

use super::launch::LANES;
use super::metal_workspace::{MetalPool, MetalWorkspace};
use super::{Failure, Kernel, Launch, Queued, source};
use crate::BLOCK;

/// How many uses of its encoders candle puts in one command buffer, before it commits that and starts another.
/// The variable and the default are those of `Commands::new` in candle-metal-kernels.
static USES_PER_COMMAND_BUFFER: LazyLock<usize> = LazyLock::new(|| {
    let setting = std::env::var("CANDLE_METAL_COMPUTE_PER_BUFFER");
    setting.ok().and_then(|uses| uses.parse().ok()).unwrap_or(50)
});

/// The largest setting of `CANDLE_METAL_COMPUTE_PER_BUFFER` at which `start` fills a command
/// buffer. Whoever sets a larger one wants candle to commit only at a wait.
const MOST_USES_TO_FILL: usize = 10_000;

/// The kernel, compiled for one card.
pub(super) struct Metal {
    /// The first launch's pipeline, which summarises the blocks of each view.
    summarise: ComputePipeline,
    /// The second launch's pipeline, which runs the jobs.
    finish: ComputePipeline,
    pool: Arc<MetalPool>,
}

impl Metal {
    /// Compiles both launches for the device's card. Every failure counts as lasting, so it is not tried again.
    pub(super) fn compile(device: &MetalDevice) -> std::result::Result<Self, Failure> {
        let source = source::read(source::METAL).map_err(Failure::Lasting)?;
        let pipeline = |entry: &str| compile(device, &source, entry).map_err(Failure::Lasting);
        Ok(Self {
            summarise: pipeline("summarise_rows")?,
            finish: pipeline("finish_rows")?,
            pool: Arc::default(),
        })
    }

    /// Encodes both launches. The buffers' indices are those in `platform/metal_entry.h`.
    fn encode(&self, launch: &Launch, workspace: &MetalWorkspace, kept: &Buffer) -> Result<()> {
        let logits = buffer_of(&launch.tensors[0])?;
        // If no job has a draft, this binds the logits again, and the kernel does not read the
        // binding.
        let drafts = buffer_of(&launch.tensors[launch.tensors.len() - 1])?;
        let commands = launch.device.as_metal_device()?.command_encoder()?;
        let encoder: &ComputeCommandEncoder = commands.as_ref();
        let start = |pipeline: &ComputePipeline| {
            encoder.set_compute_pipeline_state(pipeline);
            encoder.set_input_buffer(0, Some(&logits), 0);
            encoder.set_input_buffer(1, Some(&drafts), 0);
            encoder.set_input_buffer(2, Some(&workspace.words), 0);
            // candle places its barriers by which buffers are outputs, so this puts one between the launches.
            encoder.set_output_buffer(3, Some(&workspace.scratch), 0);
        };

        start(&self.summarise);
        encoder.set_input_buffer(4, Some(&workspace.words), launch.views.start * size_of::<u32>());
        encoder.dispatch_thread_groups(size(launch.views.len(), launch.chunks), size(LANES, 1));

        start(&self.finish);
        encoder.set_output_buffer(4, Some(&workspace.records), 0);
        encoder.set_output_buffer(5, Some(kept), 0);
        dispatch(encoder, launch.groups);
        Ok(())
    }
}

impl Kernel for Metal {
    fn launch(&self, launch: Launch) -> Result<Queued> {
        let device = launch.device.as_metal_device()?.clone();
        let workspace = self.pool.take(&device, &launch)?;
        let kept = match launch.kept {
            Some((dtype, length)) => {
                let buffer = device.new_buffer(length, dtype, "sampling output")?;
                self.encode(&launch, &workspace, &buffer)?;
                let storage = MetalStorage::new(buffer, device.clone(), length, dtype);
                let storage = Storage::Metal(storage);
                Some(Tensor::from_storage(storage, length, BackpropOp::none(), false))
            }
            None => {
                // Metal wants a buffer for every argument. With nothing to keep, the kernel leaves this one alone.
                self.encode(&launch, &workspace, &workspace.records)?;
                None
            }
        };
        let pool = self.pool.clone();
        Ok(Queued { kept, records: Box::new(move || pool.finish(&device, workspace)) })
    }

    /// The GPU starts on a command buffer only once it is committed, and candle has no call that commits without
    /// waiting. It does commit a command buffer that is full, so this fills it with uses that encode nothing.
    fn start(&self, device: &Device) -> Result<()> {
        if *USES_PER_COMMAND_BUFFER <= MOST_USES_TO_FILL {
            // With a setting of 0, candle commits at every use.
            for _ in 0..(*USES_PER_COMMAND_BUFFER).max(1) {
                device.as_metal_device()?.command_encoder()?;
            }
        }
        Ok(())
    }
}

/// Returns a handle on the buffer that holds a tensor's whole storage.
fn buffer_of(tensor: &Tensor) -> Result<Buffer> {
    match &*tensor.storage_and_layout().0 {
        Storage::Metal(storage) => Ok(storage.buffer().clone()),
        _ => candle_core::bail!("the Metal kernel needs tensors on Metal"),
    }
}

/// Compiles `source` without fast maths, and returns the pipeline of its function `entry`.
///
/// # Errors
///
/// Returns a message if the source does not compile or has no function `entry`, or if the device
/// cannot run that function in groups of 256 threads with a SIMD width of 32, as the kernels
/// assume.
pub fn compile(
    device: &MetalDevice,
    source: &str,
    entry: &str,
) -> std::result::Result<ComputePipeline, String> {
    let options = MTLCompileOptions::new();
    #[expect(deprecated, reason = "its replacement needs macOS 15")]
    options.setFastMathEnabled(false);
    let device = device.metal_device();
    let library = device
        .new_library_with_source(source, Some(&options))
        .map_err(|error| error.to_string())?;
    let function = library.get_function(entry, None).map_err(|error| error.to_string())?;
    let pipeline = device
        .new_compute_pipeline_state_with_function(&function)
        .map_err(|error| error.to_string())?;

    let threads = pipeline.max_total_threads_per_threadgroup();
    let lanes = pipeline.as_ref().threadExecutionWidth();
    if threads < BLOCK || lanes != LANES {
        return Err(format!(
            "it needs groups of {BLOCK} threads and a SIMD width of {LANES}, and the device gives it \
             {threads} and {lanes}"
        ));
    }
    Ok(pipeline)
}

/// Queues `groups` groups, each with a thread for every token of a block.
pub fn dispatch(encoder: &ComputeCommandEncoder, groups: usize) {
    encoder.dispatch_thread_groups(size(groups, 1), size(BLOCK, 1));
}

fn size(width: usize, height: usize) -> MTLSize {
    MTLSize { width, height, depth: 1 }
}
