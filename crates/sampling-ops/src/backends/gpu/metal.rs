//! The kernel on Metal, queued on candle's own encoder.
//!
//! [`super::launch`] explains a step's buffers: the words of the jobs' programs, the records of their outcomes, and
//! what is kept on the device. [`super::view`] explains the views of the rows that the first launch reads.

use std::sync::{Arc, LazyLock};

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, MetalDevice, MetalStorage, Result, Storage, Tensor};
use candle_metal_kernels::metal::{Buffer, ComputeCommandEncoder, ComputePipeline};
use objc2_metal::{MTLCompileOptions, MTLComputePipelineState, MTLSize};

use super::launch::{LANES, MOST_BOUND_TENSORS};
use super::metal_workspace::MetalPool;
use super::source::Build;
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

// The indices of a launch's buffers, as in `platform/metal_entry.h`. Each launch has two buffers of
// its own, and the tensors take the indices from `FIRST_TENSOR` on.
const WORDS: usize = 0;
const SCRATCH: usize = 1;
pub(super) const OWN: [usize; 2] = [2, 3];
const FIRST_TENSOR: usize = 4;

/// The pipelines of the first two launches, from one build of the kernel.
pub(super) struct Pipelines {
    /// The first launch's pipeline, which summarises the blocks of each view.
    summarise: ComputePipeline,
    /// The second launch's pipeline, which runs the jobs.
    finish: ComputePipeline,
}

/// The buffers that every launch of a step or of a filter has.
pub(super) struct Bindings<'a> {
    words: &'a Buffer,
    scratch: &'a Buffer,
    tensors: Vec<Buffer>,
}

/// Turns each offset in the launch's words into an address, which has its tensor's index in its highest
/// byte. It fails if the launch reads more tensors than the kernel has buffers for.
pub(super) fn locate(launch: &mut Launch) -> Result<()> {
    let mut indices = 0..MOST_BOUND_TENSORS as u64;
    launch.locate(|_| match indices.next() {
        Some(index) => Ok(index << 56),
        None => {
            candle_core::bail!("a launch on Metal can read {MOST_BOUND_TENSORS} tensors at most")
        }
    })
}

impl<'a> Bindings<'a> {
    pub(super) fn new(launch: &Launch, words: &'a Buffer, scratch: &'a Buffer) -> Result<Self> {
        let tensors = launch.tensors.iter().map(buffer_of).collect::<Result<_>>()?;
        Ok(Self { words, scratch, tensors })
    }

    /// Chooses the pipeline of the next dispatch, and binds the buffers.
    pub(super) fn bind(&self, encoder: &ComputeCommandEncoder, pipeline: &ComputePipeline) {
        encoder.set_compute_pipeline_state(pipeline);
        encoder.set_input_buffer(WORDS, Some(self.words), 0);
        // candle places its barriers by which buffers are outputs, so this puts one between the launches.
        encoder.set_output_buffer(SCRATCH, Some(self.scratch), 0);
        // Metal wants a buffer for every argument, so the tensors repeat in the places that are not read.
        for (index, buffer) in self.tensors.iter().cycle().take(MOST_BOUND_TENSORS).enumerate() {
            encoder.set_input_buffer(FIRST_TENSOR + index, Some(buffer), 0);
        }
    }

    /// Binds the words from `place` on as the launch's first own buffer.
    pub(super) fn bind_words_from(&self, encoder: &ComputeCommandEncoder, place: usize) {
        encoder.set_input_buffer(OWN[0], Some(self.words), place * size_of::<u32>());
    }
}

impl Pipelines {
    /// Compiles both launches for the device's card. Every failure counts as lasting, so it is not tried again.
    pub(super) fn compile(
        device: &MetalDevice,
        source: &str,
    ) -> std::result::Result<Self, Failure> {
        let pipeline = |entry: &str| compile(device, source, entry).map_err(Failure::Lasting);
        Ok(Self { summarise: pipeline("summarise_rows")?, finish: pipeline("finish_rows")? })
    }

    /// Encodes both launches. `outputs` are the records and what is kept on the device, each with the
    /// offset in bytes at which it starts.
    pub(super) fn encode(
        &self,
        encoder: &ComputeCommandEncoder,
        launch: &Launch,
        bindings: &Bindings<'_>,
        outputs: [(&Buffer, usize); 2],
    ) {
        bindings.bind(encoder, &self.summarise);
        bindings.bind_words_from(encoder, launch.views.start);
        encoder.dispatch_thread_groups(size(launch.views.len(), launch.chunks), size(LANES, 1));

        bindings.bind(encoder, &self.finish);
        for (index, (output, offset)) in OWN.into_iter().zip(outputs) {
            encoder.set_output_buffer(index, Some(output), offset);
        }
        dispatch(encoder, launch.groups);
    }
}

/// The steps' build of the kernel, compiled for one card.
pub(super) struct Metal {
    pipelines: Pipelines,
    pool: Arc<MetalPool>,
}

impl Metal {
    pub(super) fn compile(device: &MetalDevice) -> std::result::Result<Self, Failure> {
        let source = source::read(source::METAL, Build::Steps).map_err(Failure::Lasting)?;
        Ok(Self { pipelines: Pipelines::compile(device, &source)?, pool: Arc::default() })
    }
}

impl Kernel for Metal {
    fn launch(&self, mut launch: Launch) -> Result<Queued> {
        locate(&mut launch)?;
        let device = launch.device.as_metal_device()?.clone();
        let workspace = self.pool.take(&device, &launch)?;
        let kept = match (launch.kept, &launch.target) {
            (None, _) => None,
            (_, Some(target)) => Some(target.clone()),
            (Some((dtype, length)), None) => Some(new_output(&device, dtype, length)?),
        };
        let kept_offset =
            kept.as_ref().map_or(0, |kept| kept.layout().start_offset() * size_of::<u32>());
        // Metal wants a buffer for every argument. With nothing to keep, the kernel leaves this one alone.
        let kept_buffer = kept.as_ref().map_or(Ok(workspace.records.clone()), buffer_of)?;
        {
            let bindings = Bindings::new(&launch, &workspace.words, &workspace.scratch)?;
            let commands = device.command_encoder()?;
            let outputs = [(&workspace.records, 0), (&kept_buffer, kept_offset)];
            self.pipelines.encode(commands.as_ref(), &launch, &bindings, outputs);
        }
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

/// Makes a vector from candle's pool, which is uninitialised until a kernel has filled it.
pub(super) fn new_output(device: &MetalDevice, dtype: DType, length: usize) -> Result<Tensor> {
    let buffer = device.new_buffer(length, dtype, "sampling output")?;
    let storage = Storage::Metal(MetalStorage::new(buffer, device.clone(), length, dtype));
    Ok(Tensor::from_storage(storage, length, BackpropOp::none(), false))
}

/// Returns a handle on the buffer that holds a tensor's whole storage.
pub(super) fn buffer_of(tensor: &Tensor) -> Result<Buffer> {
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

pub(super) fn size(width: usize, height: usize) -> MTLSize {
    MTLSize { width, height, depth: 1 }
}
